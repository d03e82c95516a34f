// The optimizer steps of shardwise.Engine, and shardwise.StepReport.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Limit = std::optional<double>;

struct StepReport {
  sw_step_report values = SW_STEP_REPORT_INIT;
  std::vector<bool> stepped;
};

StepReport report(Engine& engine) {
  StepReport result;
  std::vector<uint8_t> stepped(engine.params.size());
  result.values.stepped = stepped.data();
  engine.call(sw_engine_wait, &result.values);
  result.stepped.assign(stepped.begin(), stepped.end());
  return result;
}

template <auto kFunction>
void with_clipping(Engine& engine, Limit max_norm, Limit max_value, const AnyStream& stream) {
  const sw_clipping clipping = to_clipping(max_norm, max_value);
  engine.call(kFunction, &clipping, engine.raw_stream(stream));
}

Array loss_scale(Engine& engine) {
  const float* scale = nullptr;
  engine.call(sw_engine_loss_scale, &scale);
  return view(const_cast<float*>(scale), {}, SW_F32, engine.place, engine.shared());
}

void unscale(Engine& engine, const Array& scale, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  const Buffer buffer = work.read(scale, "scale").of(SW_F32, 1);
  engine.call(sw_engine_unscale, static_cast<const float*>(buffer.data), work.stream());
}

void complete_norm(Engine& engine, const std::optional<Array>& out, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  const Buffer buffer = work.write(out, "out").of(SW_F64, 1);
  engine.call(sw_engine_norm, static_cast<double*>(buffer.data), work.stream());
}

sw_optimizer get_optimizer(Engine& engine, size_t group) {
  sw_optimizer optimizer = SW_ADAMW_INIT;
  engine.call(sw_engine_get_optimizer, group, &optimizer);
  return optimizer;
}

void set_optimizer(Engine& engine, size_t group, const sw_optimizer& optimizer) {
  engine.call(sw_engine_set_optimizer, group, &optimizer);
}

void bind_report(nb::module_& module) {
  using Report = const StepReport&;
  nb::class_<StepReport> type(module, "StepReport",
                              "The outcome of a step, which `Engine.report` returns.");
  type.def_prop_rw(
      "norm", [](Report r) { return r.values.norm; },
      [](StepReport& r, double value) { r.values.norm = value; },
      "The norm of the averaged and unscaled gradient, before clipping.");
  type.def_prop_ro(
      "overflow", [](Report r) { return r.values.overflow != 0; },
      "Whether the norm is infinite or NaN.");
  type.def_prop_ro(
      "skipped", [](Report r) { return r.values.skipped != 0; },
      "Whether the update changes nothing, after an overflow or a total weight of zero.");
  type.def_prop_ro(
      "weight", [](Report r) { return r.values.weight; },
      "What the summed gradient was divided by, besides the loss scale.");
  type.def_prop_ro(
      "loss_scale", [](Report r) { return r.values.loss_scale; },
      "The loss scale of the next step.");
  type.def_ro("stepped", &StepReport::stepped, "For each parameter, whether it takes this step.");
  def_repr(type, {"norm", "overflow", "skipped", "weight", "loss_scale", "stepped"});
}

}  // namespace

void bind_steps(nb::module_& module, nb::class_<Engine>& type) {
  bind_report(module);
  const auto stream = "stream"_a = nb::none();
  const auto max_norm = "max_norm"_a = nb::none();
  const auto max_value = "max_value"_a = nb::none();
  type.def_prop_ro("loss_scale", loss_scale, nb::rv_policy::move, R"(
The factor for the loss, as a view of one float32 that steps change. It is 1 without a scaler.)");
  type.def("unscale", unscale, "scale"_a, nb::kw_only(), stream, R"(
Divides this step's gradients by a loss scale of your own, in an engine without a scaler.

Call it before the step, with the same scale on every rank.

Args:
    scale: An array of one float32 on the engine's device.
    stream: The stream that orders the work.)");
  type.def("get_optimizer", get_optimizer, "group"_a, R"(
Gives a group's current settings. It needs no other rank.

They are those from the engine's creation, from `set_optimizer` or from `load`, whichever came last.

Args:
    group: The group's index in the engine's `groups`.

Returns:
    A copy of the settings, which you can change and pass to `set_optimizer`.)");
  type.def("set_optimizer", set_optimizer, "group"_a, "optimizer"_a, R"(
Changes a group's settings from the next update on. Every rank must set the same.

Args:
    group: The group's index in the engine's `groups`.
    optimizer: The new settings. The algorithm cannot change, nor whether SGD has momentum.)");
  type.def("step", with_clipping<sw_engine_step>, nb::kw_only(), max_norm, max_value, stream, R"(
Takes an optimizer step, which is `norm` and then `update`. Every rank must call it.

Args:
    max_norm: The limit for the norm of the whole gradient. By default there is none.
    max_value: The limit for each element's magnitude, applied after `max_norm`. By default there is
        none.
    stream: The stream that orders the work.)");
  type.def("norm", complete_norm, "out"_a = nb::none(), nb::kw_only(), stream, R"(
Completes the gradient's norm, and adjusts the loss scale. Every rank must call it.

An `update` or a `skip` must follow.

Args:
    out: An array of one float64 on the engine's device, which gets the norm. `report` has it too.
    stream: The stream that orders the work.

Raises:
    DivergedError: Earlier steps have reached the engine's `max_skips` or `min_loss_scale`.)");
  type.def("clip", with_clipping<sw_engine_clip>, nb::kw_only(), max_norm, max_value, stream, R"(
Makes the shards of "grad" final, for an optimizer of your own. Every rank must call it.

Call it after `norm`. It averages, unscales and clips the gradient. Then step the "master" shards of
the `external` groups, and call `update` without limits.

Args:
    max_norm: The limit for the norm of the whole gradient. By default there is none.
    max_value: The limit for each element's magnitude, applied after `max_norm`. By default there is
        none.
    stream: The stream that orders the work.)");
  type.def("update", with_clipping<sw_engine_update>, nb::kw_only(), max_norm, max_value, stream,
           R"(
Clips the gradients, updates the weights and forgets the gradients. Every rank must call it.

Call it after `norm`, with no unit acquired. If a gradient is infinite or NaN on any rank, all ranks
leave the weights and the optimizer state as they are.

Args:
    max_norm: The limit for the norm of the whole gradient. By default there is none.
    max_value: The limit for each element's magnitude, applied after `max_norm`. By default there is
        none.
    stream: The stream that orders the work.)");
  type.def("skip", on_stream<sw_engine_skip>, nb::kw_only(), stream, R"(
Forgets this step's gradients, between passes or in place of `update`. Every rank must call it.

Args:
    stream: The stream that orders the work.)");
  type.def("join", on_stream<sw_engine_join>, nb::kw_only(), stream, R"(
Makes a stream and the engine each wait for the other's work so far.

Call it before and after a collective of your own, so that it does not run beside the engine's, as
NCCL asks of two communicators. On a GPU the host does not wait.

Args:
    stream: The stream to order with the engine's work.)");
  type.def(
      "wait", [](Engine& engine) { engine.call(sw_engine_wait, nullptr); },
      "Waits for the engine's work so far. One rank may call it alone.");
  type.def("report", report, R"(
Waits for the engine's work so far, and reports on it. One rank may call it alone.

Returns:
    The outcome of the latest `step` or `norm`.)");
}

}  // namespace shardwise::python
