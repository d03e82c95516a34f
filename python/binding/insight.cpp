// The reports of shardwise.Engine on its memory and time.
#include <nanobind/stl/filesystem.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

sw_memory_report memory(Engine& engine) {
  sw_memory_report report = SW_MEMORY_REPORT_INIT;
  engine.call(sw_engine_memory, &report);
  return report;
}

sw_phase_report phase(Engine& engine, const std::string& name) {
  const int which = choose(
      name, {"forward", "backward", "gather", "reduce", "norm", "update", "offload"}, "phase");
  sw_phase_report report = SW_PHASE_REPORT_INIT;
  engine.call(sw_engine_phase, static_cast<sw_phase>(which), &report);
  return report;
}

void write_trace(Engine& engine, const std::filesystem::path& path) {
  engine.call(sw_engine_write_trace, c_text(path.native()));
}

void bind_memory_report(nb::module_& module) {
  using Report = sw_memory_report;
  nb::class_<Report> type(module, "MemoryReport", R"(
The bytes that an engine holds on one rank, which `Engine.memory` returns.

`weights`, `gradients`, `optimizer` and `buffers` are on the engine's device. They add up to its
peak, which is at the end of a backward pass.)");
  type.def_ro("weights", &Report::weights,
              "The bytes of the whole weights, or at stage 3 of their shard.");
  type.def_ro("gradients", &Report::gradients,
              "The bytes of the reduced shard, and at stages 0 and 1 of the whole gradients.");
  type.def_ro("optimizer", &Report::optimizer,
              "The bytes of master weights, moments and added state.");
  type.def_ro("buffers", &Report::buffers,
              "The bytes of units in flight, of staging and of NCCL's connections.");
  type.def_ro("offloaded", &Report::offloaded, "The bytes in pinned host memory.");
  type.def_ro(
      "idle", &Report::idle,
      "At stage 3, the bytes of `gradients` and `buffers` that are lent to the activations.");
  def_repr(type, {"weights", "gradients", "optimizer", "buffers", "offloaded", "idle"});
}

void bind_phase_report(nb::module_& module) {
  using Report = sw_phase_report;
  nb::class_<Report> type(
      module, "PhaseReport",
      "The totals of one kind of work on one rank, which `Engine.phase` returns.");
  type.def_ro("count", &Report::count, "How often it has run.");
  type.def_ro("bytes", &Report::bytes,
              "The bytes that it has sent to other ranks, or that offloading has copied.");
  type.def_ro("seconds", &Report::seconds,
              "Its time while profiling was on, with the waits for other ranks.");
  def_repr(type, {"count", "bytes", "seconds"});
}

}  // namespace

void bind_insight(nb::module_& module, nb::class_<Engine>& type) {
  bind_memory_report(module);
  bind_phase_report(module);
  type.def("memory", memory, R"(
Reports the memory that the engine holds on this rank.

Returns:
    The bytes of each kind.)");
  type.def("profile", forwarding<sw_engine_profile, Engine, bool>, "on"_a = true, R"(
Turns timing and tracing on or off, for this rank. Counts and bytes are always kept.

Args:
    on: Whether to time and trace from now on.)");
  type.def("phase", phase, "name"_a, R"(
Waits for the engine's work so far, and reports on one kind of it. One rank may call it alone.

Args:
    name: "forward" or "backward" for your work from a unit's acquire to its release, or "gather",
        "reduce", "norm", "update" or "offload" for the engine's.

Returns:
    This rank's totals since the engine was created.)");
  type.def("write_trace", write_trace, "path"_a, R"(
Writes this rank's latest 100,000 profiled spans to a file, as JSON that Perfetto opens.

Args:
    path: The file to write. Give each rank its own.)");
}

}  // namespace shardwise::python
