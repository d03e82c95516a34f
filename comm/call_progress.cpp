// The process's list of communicators.
#include "comm/call_progress.hpp"

#include <set>

#include "core/hash.hpp"
#include "core/host/fork.hpp"

namespace shardwise {
namespace {

struct ProgressList {
  std::mutex mutex;
  std::set<CallProgress*> all;
};

ProgressList& progress_list() { return process_local<ProgressList>(); }

}  // namespace

CallProgress::CallProgress(const Membership& membership, HealthMonitor& health)
    : communicator_(fingerprint(membership.job)),
      is_an_engines_(membership.workload == Workload::kEngine),
      health_(health) {
  const std::lock_guard lock(progress_list().mutex);
  progress_list().all.insert(this);
}

CallProgress::~CallProgress() {
  const std::lock_guard lock(progress_list().mutex);
  progress_list().all.erase(this);
}

CallProgress::Count CallProgress::count() const {
  const uint64_t edges = edges_;
  return {.communicator = communicator_,
          .begun = (edges + 1) / 2,
          .is_running = edges % 2 == 1,
          .is_an_engines = is_an_engines_};
}

void CallProgress::set_label(const std::string& label) {
  const std::lock_guard lock(mutex_);
  label_ = label;
}

std::string CallProgress::label() const {
  const std::lock_guard lock(mutex_);
  return label_;
}

std::vector<CallProgress::Count> CallProgress::of_process() {
  const std::lock_guard lock(progress_list().mutex);
  std::vector<Count> counts;
  for (const CallProgress* each : progress_list().all) counts.push_back(each->count());
  return counts;
}

void CallProgress::fail(uint64_t communicator, Status status, const std::string& message) {
  const std::lock_guard lock(progress_list().mutex);
  for (CallProgress* each : progress_list().all) {
    if (each->communicator_ == communicator) each->health_.fail_all(status, message);
  }
}

}  // namespace shardwise
