// The C API for an engine's memory report, its profile, and plans.
#include <fstream>

#include "api/config.hpp"
#include "api/handles.hpp"

using namespace shardwise;

namespace {

constexpr int kMaxPlannedRanks = 1 << 20;

sw_memory_report to_c(const MemoryUse& use) {
  return {0, use.weights, use.gradients, use.optimizer, use.buffers, use.offloaded, use.idle};
}

Config planned_config(const sw_param* params, size_t count, size_t stride,
                      const sw_engine_options* options, DeviceKind device, int ranks,
                      int machine_ranks) {
  require(ranks >= 1 && ranks <= kMaxPlannedRanks, "ranks must be from 1 to ", kMaxPlannedRanks,
          ", but is ", ranks);
  Config config = to_config(params, count, stride,
                            with_defaults(options, SW_ENGINE_OPTIONS_INIT, "options"), device);
  require(machine_ranks >= 1 && ranks % machine_ranks == 0, "machines of ", machine_ranks,
          " ranks do not divide the ", ranks, " ranks");
  config.complete(ranks);
  config.place(ranks, 0, [machine_ranks](int rank) { return rank / machine_ranks; });
  return config;
}

}  // namespace

sw_status sw_engine_memory(const sw_engine* engine, sw_memory_report* report) {
  return guarded([&] {
    checked(report, "report");
    fill_in(report, to_c(deref(engine, "engine").memory()));
  });
}

sw_status sw_engine_profile(sw_engine* engine, int on) {
  return guarded([&] { deref(engine, "engine").set_profiling(on != 0); });
}

sw_status sw_engine_phase(sw_engine* engine, sw_phase phase, sw_phase_report* report) {
  return guarded([&] {
    checked(report, "report");
    const auto activity = to_enum<Activity>(phase, SW_PHASE_OFFLOAD, "sw_phase");
    const Profiler::Totals& totals = deref(engine, "engine").profile().totals(activity);
    fill_in(report, {0, totals.count, totals.bytes, totals.seconds});
  });
}

sw_status sw_engine_write_trace(sw_engine* engine, const char* path) {
  return guarded([&] {
    require(path != nullptr, "path is NULL");
    const std::string trace = deref(engine, "engine").profile().trace();
    std::ofstream file(path);
    file << trace;
    file.close();
    const int code = errno;
    if (!file)
      fail(Status::kFile, "cannot write the trace to \"", path,
           "\": ", std::generic_category().message(code));
  });
}

sw_status sw_plan(const sw_param* params, size_t count, size_t stride,
                  const sw_engine_options* options, sw_device device, int ranks,
                  sw_memory_report* memory, uint64_t* sent_bytes) {
  return guarded([&] {
    checked(memory, "memory");
    uint64_t& sent = deref(sent_bytes, "sent_bytes");
    const DeviceKind kind = to_choice(device, -1).kind;
    const Config config = planned_config(params, count, stride, options, kind, ranks, ranks);
    const Layout layout(config, ranks);
    sent = Traffic(config, layout, kind, false).in_a_step();
    fill_in(memory, to_c(plan_memory(config, layout, kind, ranks)));
  });
}

sw_status sw_plan_machines(const sw_param* params, size_t count, size_t stride,
                           const sw_engine_options* options, sw_device device, int ranks,
                           int machine_ranks, sw_memory_report* memory, uint64_t* sent_bytes) {
  return guarded([&] {
    checked(memory, "memory");
    uint64_t& sent = deref(sent_bytes, "sent_bytes");
    const DeviceKind kind = to_choice(device, -1).kind;
    const Config config =
        planned_config(params, count, stride, options, kind, ranks, machine_ranks);
    const Layout layout(config, ranks);
    sent = Traffic(config, layout, kind, false, machine_ranks).in_a_step();
    fill_in(memory, to_c(plan_memory(config, layout, kind, machine_ranks)));
  });
}

sw_status sw_plan_snapshot(const sw_param* params, size_t count, size_t stride,
                           const sw_engine_options* options, int ranks, int machine_ranks,
                           uint64_t* bytes) {
  return guarded([&] {
    uint64_t& result = deref(bytes, "bytes");
    const Config config =
        planned_config(params, count, stride, options, DeviceKind::kHost, ranks, machine_ranks);
    result = saved_bytes(config, Layout(config, ranks));
  });
}
