// The schedule of stage 3, where a rank keeps only its shard of the weights.
//
// The caller's acquires and releases set the order, and the ranks compare them. A unit is gathered
// at its first acquire, and reduced at its last release in a backward pass.
#include "sharding/engine/schedule.hpp"
#include "sharding/weights/gatherer.hpp"

namespace shardwise {
namespace {

class UnitSchedule final : public Schedule {
 public:
  UnitSchedule(EngineContext& context, const CallOrder& order, Reducer& reducer, Weights& weights)
      : ctx_(context),
        order_(order),
        reducer_(reducer),
        gatherer_(context, weights),
        is_due_(ctx_.layout.units().size()) {}

  void check_into(size_t unit, void* into) const override {
    if (into == nullptr) return;
    const size_t words = ctx_.layout.units()[unit].bytes / sizeof(double);
    ctx_.device().check({into, words, Dtype::kF64}, "into");
    require(!order_.is_held(unit) || into == gatherer_.address(unit), "unit ", unit,
            " is acquired already, and its weights are not at `into`");
  }

  void expect_gradient(const char* call, size_t param) const override {
    const Param& given = ctx_.config.params[param];
    if (order_.holds(given.unit, Pass::kBackward) == 0) {
      out_of_order(call, given.title(), " is in unit ", given.unit,
                   ": call sw_engine_acquire for it, with SW_BACKWARD, first");
    }
    reducer_.tracker().expect_not_ready(call, param, "sw_engine_release");
  }

  void* acquire(size_t unit, Pass pass, void* into, Stream stream) override {
    if (order_.holds(unit, pass) == 0) {
      ctx_.mesh.all().agree(cat("sw_engine_acquire(unit ", unit, ", ", name_of(pass), ")"),
                            ctx_.mesh.stream());
      if (pass == Pass::kBackward && !ctx_.layout.units()[unit].trained().empty()) {
        is_due_[unit] = true;
        if (reducer_.syncs()) reducer_.buffers().reserve(unit);
      }
    }
    gatherer_.acquire(unit, pass, into, stream);
    return gatherer_.address(unit);
  }

  void release(size_t unit, Pass pass, Stream stream) override {
    gatherer_.note_use(unit, stream);
    if (!order_.is_held(unit)) gatherer_.release(unit);
    if (pass != Pass::kBackward || order_.holds(unit, pass) > 0) return;
    reducer_.close_unit(unit);
    reduce_if_due(unit);
  }

  void* weights(size_t param) const override {
    const Placement& place = ctx_.layout.placement(param);
    return gatherer_.address(place.unit) + place.unit_offset;
  }

  const std::byte* guarded_copy(size_t unit) const override {
    const bool is_trusted = ctx_.config.trusts_writes &&
                            (ctx_.config.inference || gatherer_.is_in_callers_memory(unit));
    return is_trusted ? nullptr : gatherer_.address(unit);
  }

  void end_pass() override {
    for (size_t unit = 0; unit < is_due_.size(); ++unit) reduce_if_due(unit);
    gatherer_.end_pass();
  }

  void end_step() override { is_due_.assign(is_due_.size(), false); }

  const std::vector<size_t>& grad_order() const override {
    fail(Status::kArgument, "stage 3 learns no order: it reduces units as they close");
  }

  void note_new_weights(Stream /*stream*/) override {
    gatherer_.free_gathered_units();
    gatherer_.end_pass();
  }

  void free_gathered_units() override { gatherer_.free_gathered_units(); }
  size_t gathered_bytes() const override { return gatherer_.bytes(); }

 private:
  void reduce_if_due(size_t unit) {
    if (!reducer_.syncs() || !is_due_[unit]) return;
    reducer_.reduce(unit, "unit");
    is_due_[unit] = false;
  }

  EngineContext& ctx_;
  const CallOrder& order_;
  Reducer& reducer_;
  Gatherer gatherer_;
  // For each unit: whether it was acquired for a backward pass, and is not reduced yet.
  std::vector<bool> is_due_;
};

}  // namespace

std::unique_ptr<Schedule> make_unit_schedule(EngineContext& context, const CallOrder& order,
                                             Reducer& reducer, Weights& weights) {
  return std::make_unique<UnitSchedule>(context, order, reducer, weights);
}

}  // namespace shardwise
