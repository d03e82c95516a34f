// The schedule of stages 0 to 2, where every rank keeps the whole weights and a unit is a bucket.
//
// A bucket takes its turn as soon as it and all before it are complete. The order is at first the
// one that the configuration expects, and after the first pass the one that was seen.
#include "sharding/engine/reduction_queue.hpp"
#include "sharding/engine/schedule.hpp"

namespace shardwise {
namespace {

class BucketSchedule final : public Schedule {
 public:
  BucketSchedule(EngineContext& context, Reducer& reducer)
      : ctx_(context),
        reducer_(reducer),
        weights_ready_(ctx_.device().make_event()),
        queue_(reducer, ctx_.layout.units().size(), "bucket") {
    order_units(ctx_.config.arrivals());
    queue_.start(turns_);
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
    while (!queue_.remaining().empty() &&
           reducer_.tracker().is_complete(queue_.remaining().front().unit)) {
      queue_.take_turn();
    }
  }

  void end_pass() override {
    if (!reducer_.syncs()) return;
    queue_.take_remaining();
    if (learned_.empty()) learn_order();
    queue_.start(turns_);
  }

  const std::vector<size_t>& grad_order() const override {
    if (!learned_.empty()) return learned_;
    out_of_order("sw_engine_grad_order",
                 "no pass has been reduced yet: call sw_engine_backward_end first");
  }

  void note_new_weights(Stream stream) override { weights_ready_->record(stream); }

 private:
  // Orders the units as gradients that come in the order of `params` would complete them.
  void order_units(const std::vector<size_t>& params) {
    std::vector<size_t> arrived(ctx_.layout.units().size());
    turns_.clear();
    for (const size_t param : params) {
      if (ctx_.config.params[param].role != Role::kTrained) continue;
      const size_t unit = ctx_.layout.placement(param).unit;
      if (++arrived[unit] == ctx_.layout.units()[unit].params.size()) turns_.push_back({unit});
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
    const std::vector<Turn> expected = turns_;
    order_units(learned_);
    // Gradients that were early in the expected order need not be so again.
    if (turns_ != expected) reducer_.trim();
  }

  EngineContext& ctx_;
  Reducer& reducer_;
  // Follows the latest change of the weights.
  std::unique_ptr<Event> weights_ready_;
  ReductionQueue queue_;
  std::vector<Turn> turns_;
  // The order of the parameters in the first pass that reduced. Empty until then.
  std::vector<size_t> learned_;
};

}  // namespace

std::unique_ptr<Schedule> make_bucket_schedule(EngineContext& context, Reducer& reducer) {
  return std::make_unique<BucketSchedule>(context, reducer);
}

}  // namespace shardwise
