// The shared-memory barrier, its waits, and the detection of dead and late ranks on one machine.
#include "comm/shm/group.hpp"

#include <hwy/cache_control.h>
#include <sys/stat.h>

#include <map>

#include "comm/shm/rendezvous.hpp"
#include "core/deadline.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"

namespace shardwise::shm {
namespace {

// How often the barrier spins before it yields. A peer on another core usually arrives by then.
constexpr int kSpins = 32;

// Tells processes apart even if they are in different PID namespaces.
uint64_t this_process() {
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  return uint64_t{pid_namespace.st_ino} << 32 | getpid();
}

}  // namespace

Group::Group(const Membership& membership, std::vector<int> job_ranks, HealthMonitor* job)
    : HealthMonitor(membership.rank, membership.timeout),
      rank_(membership.rank),
      size_(membership.size),
      job_ranks_(job_ranks.empty() ? all_ranks(size_) : std::move(job_ranks)),
      job_(job != nullptr ? *job : *this),
      process_(this_process()),
      segment_(rendezvous(membership, job != nullptr ? job_ranks_ : std::vector<int>(),
                          header_bytes(size_))),
      mapping_(segment_.map(0, header_bytes(size_))),
      header_(mapping_.data<Header>()),
      slots_(reinterpret_cast<RankSlot*>(header_ + 1)),
      heap_(segment_, header_bytes(size_), rank_, size_) {
  slot(rank_).process = process_;
}

void Group::leave() {
  if (this_process() != process_) return;  // A forked child must not leave for its parent.
  if (header_->failed) ExitHook::note_failure();
  slot(rank_).left = true;
  wake_everyone();
}

void Group::begin(const Collective& call) {
  check();
  ++collectives_;
  call_ = &call;
  label_hash_ = call.label.empty() ? 0 : static_cast<uint32_t>(fingerprint(call.label)) | 1;
  slot(rank_).history.add(collectives_, call, call.label);
}

void Group::begin(const Exchange& exchange) {
  check();
  slot(rank_).history.add(0, {}, exchange.describe());
}

void Group::barrier() {
  Mailbox& own = mailbox(rank_, ++round_);
  if (label_hash_ != 0) own.label[call_->label.copy(own.label.data(), own.label.size() - 1)] = '\0';
  own.label_hash = label_hash_;
  own.signature = *call_;
  own.round.store(round_, std::memory_order_release);

  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < size_ && (arrived == rank_ || has_arrived(arrived))) ++arrived;
    return arrived == size_;
  };
  for (int spins = 0; !all_arrived(); ++spins) {
    hwy::Pause();
    if (spins < kSpins) continue;
    await(std::cref(all_arrived));
  }
  // The last rank to arrive gets here without sleeping, and wakes the others.
  header_->sleepers.wake_all();

  for (int peer = 0; peer < size_; ++peer) {
    const Mailbox& theirs = mailbox(peer, round_);
    if (peer != rank_ && (theirs.signature != *call_ || theirs.label_hash != label_hash_)) {
      // Every rank sees the same difference, so none goes on and the mailboxes stay as they are.
      int other = 1;
      while (signature_of(other).agrees_with(signature_of(0))) ++other;
      raise_mismatch(job_ranks_[0], signature_of(0), job_ranks_[other], signature_of(other));
    }
  }
}

void Group::wake_everyone() {
  header_->sleepers.wake_all();
  for (int rank = 0; rank < size_; ++rank) slot(rank).doorbell.wake_all();
}

// Waits in a barrier. Throws if a missing rank is gone, any rank fails, or time runs out.
void Group::await(const std::function<bool()>& all_arrived) {
  for (const Deadline yielding(timeouts::kShmYield); !yielding.passed();) {
    if (all_arrived()) return;
    std::this_thread::yield();
  }
  const Deadline deadline(timeout());
  for (Deadline next_poll(timeouts::kShmPoll);;) {
    const uint32_t ticket = header_->sleepers.take_ticket();
    if (all_arrived()) return;
    check_in_call();
    if (const auto work = while_asleep.load()) work();
    if (next_poll.passed() || deadline.passed()) {
      job_.raise_if_interrupted([this] { return describe_collective(); });
      check_missing(deadline.passed());
      next_poll = Deadline(timeouts::kShmPoll);
    }
    header_->sleepers.sleep(ticket, std::min(next_poll.seconds_left(), deadline.seconds_left()));
  }
}

// Throws if a rank that has not arrived is gone or, after the timeout, late. This is where a dead
// rank on the same machine is noticed: the kernel has released its lock on the segment.
void Group::check_missing(bool timed_out) {
  std::vector<int> late;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_ || has_arrived(peer)) continue;
    const std::optional<PeerExit> gone = exit_of(peer);
    // Ask again: it may have arrived just before it went.
    if (has_arrived(peer)) continue;
    if (gone) job_.raise_peer_exit(job_ranks_[peer], *gone, describe_collective());
    late.push_back(job_ranks_[peer]);
  }
  if (timed_out && !late.empty()) job_.raise_timeout(late, describe_collective());
}

std::optional<PeerExit> Group::exit_of(int rank) {
  // A process cannot see its own locks, and its ranks live as long as it does.
  const bool alive = segment_.is_locked_by_another(rank) || slot(rank).process == process_;
  if (slot(rank).left) return PeerExit::left();
  return alive ? std::nullopt : std::optional(PeerExit{});
}

bool Group::has_missed_pass(uint64_t position) {
  const uint64_t own = passes().copy().count;
  return std::ranges::any_of(all_ranks(size_), [&](int peer) {
    return slot(peer).passes.copy().has_begun(own, position);
  });
}

void Group::check_in_call() {
  if (!header_->failed.load(std::memory_order_acquire)) return;
  if (!finish_deadline_) finish_deadline_ = Deadline(timeouts::kShmFinishGrace);
  if (header_->failed_in <= collectives_ || finish_deadline_->passed()) check();
}

Error Group::fail_in(uint64_t collective, Status status, const std::string& message) {
  // The first rank to fail writes the error at once. Another takes over if it was killed first.
  if (header_->failure_claimed.exchange(true)) {
    for (const Deadline deadline(timeouts::kShmFailureWrite); !deadline.passed();) {
      if (header_->failed) return header_->failure.error();
      std::this_thread::yield();
    }
  }
  header_->failure = FailureNote::of(status, message);
  header_->failed_in = collective;
  header_->failed = true;
  wake_everyone();
  log(LogLevel::kError, message + describe_histories());
  return header_->failure.error();
}

CallSignature Group::signature_of(int rank) const {
  const Mailbox& box = mailbox(rank, round_);
  return {.label_hash = box.label_hash, .signature = box.signature, .label = box.label};
}

std::string Group::describe_collective() const {
  return cat("collective ", collectives_, ", ", own_signature().describe());
}

// Lists the ranks' last calls for the log. Ranks with the same history are listed together.
std::string Group::describe_histories() const {
  std::map<std::string, std::vector<int>> ranks_by_history;
  for (int rank = 0; rank < size_; ++rank) {
    ranks_by_history[slot(rank).history.describe()].push_back(job_ranks_[rank]);
  }
  std::map<int, std::string> in_order;
  for (const auto& [history, ranks] : ranks_by_history) {
    in_order[ranks[0]] = cat("\n  the last calls of ", name_ranks(ranks), ":", history);
  }
  return joined(in_order, "", [](const auto& entry) { return entry.second; });
}

void Group::raise_mismatch(int a, const CallSignature& of_a, int b, const CallSignature& of_b) {
  job_.raise(Status::kMismatch,
             cat("collective ", collectives_, " differs between ranks: rank ", a, " called ",
                 of_a.describe(), ", rank ", b, " called ", of_b.describe(),
                 ". Every rank must make the same calls in the same order."));
}

}  // namespace shardwise::shm
