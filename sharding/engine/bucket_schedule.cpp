// The schedule of stages 0 to 2, where every rank keeps the whole weights and a unit is a bucket.
//
// Buckets are reduced in one fixed order, each as soon as it and all before it are complete. That
// order is at first the one that the configuration expects, and after the first pass the one that
// was seen. Slots for the gradients are reserved in the same order, as far ahead as the pool
// allows.
#include "sharding/engine/schedule.hpp"

namespace shardwise {
namespace {

class BucketSchedule final : public Schedule {
 public:
  BucketSchedule(EngineContext& context, Reducer& reducer)
      : ctx_(context), reducer_(reducer), weights_ready_(ctx_.device().make_event()) {
    order_units(ctx_.config.arrivals());
    reserve_ahead();
  }

  void check_into(size_t /*unit*/, void* into) const override {
    require(into == nullptr, "into must be NULL at stage ", ctx_.config.stage,
            ", which gathers nothing");
  }

  void expect_gradient(const char* call, size_t param) const override {
    reducer_.tracker().expect_not_ready(call, param, "sw_engine_backward_end");
  }

  void* acquire(size_t /*unit*/, Pass /*pass*/, void* /*into*/, Stream stream) override {
    weights_ready_->hold(stream);
    return nullptr;
  }

  void* weights(size_t param) const override {
    const Placement& place = ctx_.layout.placement(param);
    return ctx_.state.held(tensor::kWeights, place.bucket).slice(place.offset, place.count).data;
  }

  void reduce_ready_units() override {
    while (is_due() && reducer_.tracker().is_complete(units_[reduced_])) reduce_next();
  }

  void end_pass() override {
    if (!reducer_.syncs()) return;
    while (is_due()) reduce_next();
    if (learned_.empty()) learn_order();
    reduced_ = 0;
    reserved_ = 0;
    reserve_ahead();
  }

  const std::vector<size_t>& grad_order() const override {
    if (!learned_.empty()) return learned_;
    out_of_order("sw_engine_grad_order",
                 "no pass has been reduced yet: call sw_engine_backward_end first");
  }

  void note_new_weights(Stream stream) override { weights_ready_->record(stream); }

 private:
  // Whether this pass has still to reduce a unit.
  bool is_due() const { return reducer_.syncs() && reduced_ < units_.size(); }

  void reduce_next() {
    const size_t unit = units_[reduced_];
    ++reduced_;
    reducer_.reduce(unit, "bucket");
    reserve_ahead();
  }

  void reserve_ahead() {
    while (reserved_ < units_.size() && reducer_.buffers().try_reserve(units_[reserved_])) {
      ++reserved_;
    }
  }

  // Orders the units as gradients that come in the order of `params` would complete them.
  void order_units(const std::vector<size_t>& params) {
    std::vector<size_t> arrived(ctx_.layout.units().size());
    units_.clear();
    for (const size_t param : params) {
      if (ctx_.config.params[param].role != Role::kTrained) continue;
      const size_t unit = ctx_.layout.placement(param).unit;
      if (++arrived[unit] == ctx_.layout.units()[unit].params.size()) units_.push_back(unit);
    }
  }

  // All ranks take the order of the one that saw the most gradients: another may have had no batch.
  void learn_order() {
    const std::string label = "the end of the first backward pass";
    Communicator& all = ctx_.mesh.all();
    const std::vector<size_t> counts = all.share(reducer_.tracker().ready_count(), label);
    const auto root = static_cast<int>(std::ranges::max_element(counts) - counts.begin());
    std::vector<size_t> order = reducer_.tracker().order();
    all.run_on_host(broadcast_in_place({order.data(), order.size() * sizeof(size_t)}, root, label));
    learned_ = std::move(order);
    const std::vector<size_t> expected = units_;
    order_units(learned_);
    // Gradients that were early in the expected order need not be so again.
    if (units_ != expected) reducer_.trim();
  }

  EngineContext& ctx_;
  Reducer& reducer_;
  // Follows the latest change of the weights.
  std::unique_ptr<Event> weights_ready_;
  // The trained units in their order, and how many of them this pass has reduced and given a slot.
  std::vector<size_t> units_;
  size_t reduced_ = 0;
  size_t reserved_ = 0;
  // The order of the parameters in the first pass that reduced. Empty until then.
  std::vector<size_t> learned_;
};

}  // namespace

std::unique_ptr<Schedule> make_bucket_schedule(EngineContext& context, Reducer& reducer) {
  return std::make_unique<BucketSchedule>(context, reducer);
}

}  // namespace shardwise
