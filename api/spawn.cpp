// The C API that forks a job's workers (shardwise/spawn.h).
#include "launch/spawn.hpp"

#include "api/bytes.hpp"
#include "bootstrap/join.hpp"
#include "checkpoint/snapshots/write_out.hpp"

using namespace shardwise;

namespace {

launch::SpawnRequest to_request(int workers, const sw_spawn_options* options) {
  const sw_spawn_options o = with_defaults(options, SW_SPAWN_OPTIONS_INIT, "options");
  require(workers >= 1 && workers <= kMaxLocalRanks, "workers must be from 1 to ", kMaxLocalRanks,
          ", but is ", workers);
  require(o.machines >= 1 && o.machines <= kMaxRanks, "machines must be from 1 to ", kMaxRanks,
          ", but is ", o.machines);
  require(o.machine >= 0 && o.machine < o.machines, "machine ", o.machine, " is not one of the ",
          o.machines, " machines, which count from 0");
  require(o.machines == 1 || o.master != nullptr, "several machines need a master");
  require(o.grace >= 0, "grace must be at least 0, but is ", o.grace);
  require(o.max_restarts >= 0, "max_restarts must be at least 0, but is ", o.max_restarts);
  require(o.min_machines >= 0 && o.min_machines <= o.machines,
          "min_machines must be from 0 to the ", o.machines, " machines, but is ", o.min_machines);
  const int min_machines = o.min_machines > 0 ? o.min_machines : o.machines;
  require(min_machines == o.machines || o.max_restarts > 0,
          "min_machines needs max_restarts, since going on without a machine is a restart");
  const auto master =
      o.master != nullptr ? std::optional(net::HostPort::parse(o.master)) : std::nullopt;
  return {.workers = workers,
          .machines = o.machines,
          .machine = o.machine,
          .master = master,
          .timeout = bootstrap::choose_timeout(o.timeout),
          .grace = o.grace,
          .max_restarts = o.max_restarts,
          .min_machines = min_machines,
          .write_snapshots = checkpoint::write_out_snapshots};
}

}  // namespace

sw_status sw_spawn(sw_spawn_function function, void* context, int workers,
                   const sw_spawn_options* options, sw_bytes** result, int* exit_status) {
  return guarded([&] {
    BytesResult value(result, "result");
    if (aligned(exit_status, "exit_status")) *exit_status = 1;
    require(function != nullptr, "function is NULL");
    launch::SpawnRequest request = to_request(workers, options);
    request.body = [&](int local_rank, std::string& own) {
      return filling(own, [&](sw_bytes* bytes) { return function(context, local_rank, bytes); });
    };
    launch::Outcome outcome = launch::spawn(request);
    if (exit_status != nullptr) *exit_status = outcome.exit_status;
    const bool succeeded = outcome.status == Status{};
    if (succeeded || outcome.status == Status::kWorker) value.hand_over(std::move(outcome.bytes));
    if (!succeeded) fail(outcome.status, outcome.message);
  });
}
