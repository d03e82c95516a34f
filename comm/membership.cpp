#include "comm/membership.hpp"

#include <climits>

#include "core/environment.hpp"
#include "core/error.hpp"

namespace shardwise {
namespace {

constexpr double kDefaultTimeout = 600;

// Going on as one rank would make each process of the job train alone, and nobody would know.
void refuse_unknown_launcher() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const int size = env_integer(name, 0, INT_MAX).value_or(1);
    require(size <= 1, name, " is ", size, ", but RANK and WORLD_SIZE are not set. Start the job ",
            "with `shardwise run`, or pass rank, size and job in sw_comm_options.");
  }
}

void read_ranks(Membership& membership) {
  const auto size = env_integer("WORLD_SIZE", 1, INT_MAX);
  const auto rank = env_integer("RANK", 0, size.value_or(INT_MAX) - 1);
  if (!size && !rank) return refuse_unknown_launcher();
  require(size && rank,
          size ? "WORLD_SIZE is set, but RANK is not" : "RANK is set, but WORLD_SIZE is not");
  membership.rank = *rank;
  membership.size = *size;
  if (launcher_local_size().value_or(*size) != *size) {
    fail(Status::kUnavailable, "WORLD_SIZE is ", *size, " and LOCAL_WORLD_SIZE is ",
         *launcher_local_size(), ", but all ranks of a job must be on one machine");
  }
}

std::string job_from_environment() {
  const auto port = env_integer("MASTER_PORT", 1, 65535);
  require(port.has_value(), "MASTER_PORT is not set, so the ranks cannot tell their job from ",
          "others. Start it with `shardwise run`, set the variable, or name the job in ",
          "sw_comm_options.");
  return cat(env_text("MASTER_ADDR").value_or(""), ":", *port);
}

}  // namespace

Membership resolve_membership(int rank, int size, const std::optional<std::string>& job,
                              double timeout) {
  Membership membership;
  if (rank == -1 && size == -1) {
    read_ranks(membership);
  } else {
    require(rank >= 0 && rank < size, "rank ", rank, " of ", size,
            " is not valid: give a rank from 0 to size - 1, or -1 for both");
    membership.rank = rank;
    membership.size = size;
  }
  require(membership.size <= kMaxRanks, membership.size, " ranks are past the limit of ",
          kMaxRanks);
  if (membership.size > 1) membership.job = job ? *job : job_from_environment();
  require(timeout >= 0, "timeout must be at least 0, but is ", timeout);
  membership.timeout =
      timeout > 0 ? timeout : env_seconds("SHARDWISE_TIMEOUT").value_or(kDefaultTimeout);
  return membership;
}

std::optional<int> launcher_local_rank() { return env_integer("LOCAL_RANK", 0, INT_MAX); }
std::optional<int> launcher_local_size() { return env_integer("LOCAL_WORLD_SIZE", 1, INT_MAX); }

}  // namespace shardwise
