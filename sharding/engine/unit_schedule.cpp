// The schedule of stage 3, where a rank keeps only its shard of the weights.
//
// A unit is gathered at its first acquire, by reading the owners' shards. Those change only between
// two fences of all ranks, so the owners need not take part. Only where NCCL must do the gathering
// do the ranks have to make the same acquires, which they then compare.
#include "comm/reads/deadlock_watch.hpp"
#include "sharding/engine/schedule.hpp"
#include "sharding/engine/unit_reductions.hpp"
#include "sharding/weights/gatherer.hpp"

namespace shardwise {
namespace {

constexpr const char* kAcquire = "sw_engine_acquire";
constexpr const char* kCure =
    "Where NCCL gathers, as between machines, all ranks must call the same units in the same "
    "order. Do so, or keep each shard group on one machine with shard_ranks";

class UnitSchedule final : public Schedule {
 public:
  UnitSchedule(EngineContext& context, const CallOrder& order, const StepState& step,
               Reducer& reducer, Weights& weights)
      : ctx_(context),
        order_(order),
        step_(step),
        reducer_(reducer),
        weights_(weights),
        gatherer_(context, weights),
        reductions_(context, reducer) {
    if (ctx_.gathers_need_agreement) deadlock_watch_.emplace(ctx_.peers, kAcquire);
  }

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
    const bool is_first = order_.holds(unit, pass) == 0;
    if (is_first && ctx_.gathers_need_agreement) {
      ctx_.mesh.shards().agree(
          cat(kAcquire, "(unit ", unit, ", ", name_of(pass), ") (", kCure, ")"),
          ctx_.mesh.stream());
    }
    gatherer_.acquire(unit, pass, into, stream);
    if (is_first && pass == Pass::kBackward) {
      reductions_.open(unit);
    } else if (is_first && order_.phase() != Phase::kBackward) {
      reductions_.note_forward(unit);
    }
    return gatherer_.address(unit);
  }

  void release(size_t unit, Pass pass, Stream stream) override {
    gatherer_.note_use(unit, stream);
    if (!order_.is_held(unit)) gatherer_.release(unit);
    if (pass != Pass::kBackward) return;
    if (!ctx_.gathers_need_agreement) ctx_.mesh.wait_for_caller(stream);
    if (order_.holds(unit, pass) == 0) reductions_.close(unit, step_.discards);
  }

  void* weights(size_t param) const override {
    const Placement& place = ctx_.layout.placement(param);
    return gatherer_.address(place.unit) + place.unit_offset;
  }

  const std::byte* guarded_copy(size_t unit) const override {
    const bool is_trusted = ctx_.config.trusts_writes && gatherer_.is_in_callers_memory(unit);
    return is_trusted ? nullptr : gatherer_.address(unit);
  }

  void end_pass() override {
    if (reducer_.syncs()) weights_.note_agreement();
    reductions_.end_pass();
    gatherer_.end_pass();
  }

  const std::vector<size_t>& grad_order() const override {
    fail(Status::kArgument, "stage 3 has no order of parameters: it reduces units as they close");
  }

  void keep_gathered_values(Stream stream) override { gatherer_.keep_gathered_values(stream); }

  void note_new_weights(Stream stream) override {
    gatherer_.free_gathered_units();
    gatherer_.end_pass();
    ctx_.gather_after(stream);
    weights_.note_agreement();
  }

  void free_gathered_units() override { gatherer_.free_gathered_units(); }
  void keep_buffers() override { reductions_.keep_buffers(); }
  size_t gathered_bytes() const override { return gatherer_.bytes(); }

 private:
  EngineContext& ctx_;
  const CallOrder& order_;
  const StepState& step_;
  Reducer& reducer_;
  Weights& weights_;
  Gatherer gatherer_;
  UnitReductions reductions_;
  std::optional<reads::DeadlockWatch> deadlock_watch_;
};

}  // namespace

std::unique_ptr<Schedule> make_unit_schedule(EngineContext& context, const CallOrder& order,
                                             const StepState& step, Reducer& reducer,
                                             Weights& weights) {
  return std::make_unique<UnitSchedule>(context, order, step, reducer, weights);
}

}  // namespace shardwise
