// Implements include/shardwise/snapshot.h.
#include "api/checkpoint.hpp"
#include "checkpoint/resume.hpp"
#include "core/log.hpp"
#include "launch/stop_signals.hpp"

using namespace shardwise;
using namespace shardwise::checkpoint;

namespace {

void log_warnings(const std::string& lines) {
  if (!lines.empty()) log(LogLevel::kError, lines);
}

}  // namespace

sw_status sw_snapshot(sw_engine* engine, const char* folder, const sw_save_options* options,
                      int* is_held, sw_stream stream) {
  return guarded([&] {
    const auto make_request = [&] {
      aligned(is_held, "is_held");
      return to_save_request(*engine, folder != nullptr ? to_folder(folder, "folder") : Path(),
                             options);
    };
    const bool held = saver_of(engine).snapshot(engine->state_calls(), make_request, {stream});
    static std::atomic<bool> has_logged = false;
    if (is_held != nullptr) {
      *is_held = held ? 1 : 0;
    } else if (!held && engine->state_calls().state().context.mesh.rank() == 0 &&
               !has_logged.exchange(true)) {
      log(LogLevel::kError,
          "this job's launcher holds no snapshots, so only what is saved outlives "
          "the ranks. `shardwise run` and sw_spawn hold them.");
    }
  });
}

sw_status sw_resume(sw_engine* engine, const char* folder, const sw_load_options* options,
                    sw_checkpoint** resumed, sw_stream stream) {
  constexpr const char* kCall = "sw_resume";
  return guarded([&] {
    sw_checkpoint*& result = cleared(resumed, "resumed");
    saver_of(engine).wait();
    Communicator& all = engine->state_calls().pause_to_replace(kCall, {stream}).context.mesh.all();
    const Resumable found = find_resumable(all, kCall, [&] {
      with_defaults(options, SW_LOAD_OPTIONS_INIT, "options");
      return to_folder(folder, "folder");
    });
    log_warnings(found.warnings);
    if (!found.path) return;
    std::unique_ptr<sw_checkpoint> opened;
    all.all_or_none(kCall, [&] { opened = std::make_unique<sw_checkpoint>(*found.path); });
    const std::string left_out =
        load_checkpoint(engine, kCall, found.path->c_str(), options, true, {stream});
    if (all.rank() == 0) log_warnings(left_out);
    result = opened.release();
  });
}

sw_status sw_resume_find(sw_comm* comm, const char* folder, sw_bytes** path, sw_bytes** warnings) {
  return guarded([&] {
    BytesResult found_path(&cleared(path, "path"), "path");
    BytesResult lines(warnings, "warnings");
    const Resumable found = find_resumable(deref(comm, "comm"), "sw_resume_find",
                                           [&] { return to_folder(folder, "folder"); });
    if (warnings == nullptr) log_warnings(found.warnings);
    lines.hand_over(found.warnings);
    if (found.path) found_path.hand_over(*found.path);
  });
}

sw_status sw_should_stop(sw_comm* comm, int* should_stop) {
  return guarded([&] {
    int& result = deref(should_stop, "should_stop");
    Communicator& all = deref(comm, "comm");
    const std::vector<uint8_t> asked =
        all.share(uint8_t{launch::has_stop_signal()}, "sw_should_stop");
    result = std::ranges::max(asked);
    if (result != 0) launch::tell_supervisor(launch::Report::kWasAskedToStop);
  });
}

void sw_heartbeat(void) { launch::show_life(); }
