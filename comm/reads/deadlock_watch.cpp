#include "comm/reads/deadlock_watch.hpp"

namespace shardwise::reads {

DeadlockWatch::DeadlockWatch(PeerMemory& memory, std::string prefix)
    : memory_(memory),
      next_rank_((memory.comm().rank() + 1) % memory.comm().size()),
      prefix_(std::move(prefix)),
      thread_([this] { despite_errors([this] { run_thread(); }); }) {}

DeadlockWatch::~DeadlockWatch() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
}

void DeadlockWatch::run_thread() {
  const Communicator& comm = memory_.comm();
  std::unique_lock lock(mutex_);
  uint64_t last_seen = 0;
  int polls = 0;
  while (
      !stopped_.wait_for(lock, Seconds(timeouts::kDeadlockPoll), [this] { return is_stopping_; })) {
    const CallProgress::Count own = comm.progress().count();
    const std::string label = comm.progress().label();
    const bool is_stuck = std::exchange(last_seen, own.begun) == own.begun && own.is_running;
    const std::optional<uint64_t> other =
        is_stuck && label.starts_with(prefix_) ? find_other_wait(own) : std::nullopt;
    polls = other ? polls + 1 : 0;
    if (!other || polls < timeouts::kDeadlockPolls) continue;
    const std::string message =
        cat("rank ", next_rank_, " waits for rank ", comm.rank(), " in another communicator, ",
            "while that rank waits for it in ", label);
    comm.health().fail_all(Status::kMismatch, message);
    return CallProgress::fail(*other, Status::kMismatch, message);
  }
}

std::optional<uint64_t> DeadlockWatch::find_other_wait(const CallProgress::Count& own) {
  Server& server = memory_.server();
  const std::optional<std::string> answer =
      server.take_answer(server.ask(next_rank_, kProgress, ""), timeouts::kDeadlockPoll);
  if (!answer) return std::nullopt;
  const std::vector<CallProgress::Count> here = CallProgress::of_process();
  std::optional<uint64_t> other;
  for (const auto& [communicator, begun, is_running, unknown] : parse_progress(*answer)) {
    if (communicator == own.communicator && begun >= own.begun) return std::nullopt;
    const auto same = std::ranges::find(here, communicator, &CallProgress::Count::communicator);
    if (is_running && same != here.end() && same->begun < begun && !same->is_an_engines) {
      other = communicator;
    }
  }
  return other;
}

}  // namespace shardwise::reads
