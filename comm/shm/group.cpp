#include "comm/shm/group.hpp"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
#include <map>
#include <thread>

#include "comm/shm/rendezvous.hpp"
#include "core/deadline.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"

namespace shardwise::shm {
namespace {

// A peer on another core usually arrives within the spins. One that needs our core gets it by the
// yields. Only then do we pay for sleeping and being woken.
constexpr int kSpins = 32;
constexpr double kYieldSeconds = 300e-6;
// A sleeper looks this often for ranks that have died.
constexpr double kPatrolSeconds = 0.05;
constexpr double kLastChanceSeconds = 0.5;

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, double seconds) {
  const timespec timeout{0, static_cast<long>(seconds * 1e9)};
  syscall(SYS_futex, &word, operation, value, &timeout, nullptr, 0);
}

// Tells processes apart even if they are in different PID namespaces.
uint64_t this_process() {
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  return uint64_t{pid_namespace.st_ino} << 32 | getpid();
}

}  // namespace

Group::Group(const Membership& membership, std::vector<int> names, HealthMonitor* job)
    : HealthMonitor(membership.rank, membership.timeout),
      rank_(membership.rank),
      size_(membership.size),
      names_(names.empty() ? all_ranks(size_) : std::move(names)),
      job_(job != nullptr ? *job : *this),
      process_(this_process()),
      segment_(
          rendezvous(membership, job != nullptr ? names_ : std::vector<int>(), board_bytes(size_))),
      mapping_(segment_.map(0, board_bytes(size_))),
      board_(mapping_.data<Board>()),
      seats_(reinterpret_cast<RankSlot*>(board_ + 1)),
      heap_(segment_, board_bytes(size_), rank_, size_) {
  seat(rank_).process = process_;
}

void Group::leave() {
  if (this_process() != process_) return;  // A forked child does not speak for its parent.
  if (board_->failed) ExitHook::note_failure();
  seat(rank_).left = true;
  wake_sleepers();
}

void Group::begin(const Collective& call) {
  check();
  ++collectives_;
  call_ = &call;
  label_hash_ = call.label.empty() ? 0 : static_cast<uint32_t>(fingerprint(call.label)) | 1;
  seat(rank_).history.add(collectives_, call, call.label);
}

void Group::begin(const Exchange& exchange) {
  check();
  seat(rank_).history.add(0, {}, exchange.describe());
}

void Group::meet() {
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
    await({std::cref(all_arrived), [this](int rank) { return !has_arrived(rank); },
           [this] { return describe_collective(); }});
  }
  // Whoever came last gets here without sleeping.
  wake_sleepers();

  for (int peer = 0; peer < size_; ++peer) {
    const Mailbox& theirs = mailbox(peer, round_);
    if (peer != rank_ && (theirs.signature != *call_ || theirs.label_hash != label_hash_)) {
      // Every rank sees the same difference, so none goes on and the mailboxes stay as they are.
      int other = 1;
      while (claim_of(other).agrees_with(claim_of(0))) ++other;
      raise_mismatch(names_[0], claim_of(0), names_[other], claim_of(other));
    }
  }
  if (after_meeting != nullptr) after_meeting();
}

void Group::signal(std::atomic<uint32_t>& flag, uint32_t value) {
  flag.store(value, std::memory_order_release);
  wake_sleepers();
}

// We write, then read the bell; a sleeper writes the bell, then reads. With a full fence in each,
// one of us sees the other's write.
void Group::wake_sleepers() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  uint32_t bell = board_->bell.load(std::memory_order_relaxed);
  if (bell % 2 == 1 && board_->bell.compare_exchange_strong(bell, bell + 1)) {
    futex(board_->bell, FUTEX_WAKE, INT_MAX, 0);
  }
}

void Group::await(const Awaited& awaited) {
  if (awaited.ready()) return;
  for (const Deadline eager(kYieldSeconds); !eager.passed();) {
    std::this_thread::yield();
    if (awaited.ready()) return;
  }
  sleep_until(awaited);
}

void Group::sleep_until(const Awaited& awaited) {
  const Deadline deadline(timeout());
  for (Deadline patrol(kPatrolSeconds);;) {
    const uint32_t bell = board_->bell.fetch_or(1) | 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (awaited.ready()) return;
    check_in_call();
    if (const auto work = while_asleep.load()) work();
    if (patrol.passed() || deadline.passed()) {
      job_.raise_if_interrupted(awaited.describe);
      check_missing(awaited, deadline.passed());
      patrol = Deadline(kPatrolSeconds);
    }
    futex(board_->bell, FUTEX_WAIT, bell, std::min(patrol.seconds_left(), deadline.seconds_left()));
  }
}

void Group::check_missing(const Awaited& awaited, bool timed_out) {
  std::vector<int> late;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_ || !awaited.missing(peer)) continue;
    const std::optional<PeerExit> gone = absence(peer);
    // Ask again: it may have done its part just before it went.
    if (!awaited.missing(peer)) continue;
    if (gone) job_.raise_absent(names_[peer], *gone, awaited.describe());
    late.push_back(names_[peer]);
  }
  if (timed_out && !late.empty()) job_.raise_timeout(late, awaited.describe());
}

std::optional<PeerExit> Group::absence(int rank) {
  // A process cannot see its own locks, and its ranks live as long as it does.
  const bool alive = segment_.is_claimed_by_another(rank) || seat(rank).process == process_;
  if (seat(rank).left) return PeerExit::left();
  return alive ? std::nullopt : std::optional(PeerExit{});
}

void Group::check_in_call() {
  if (!board_->failed.load(std::memory_order_acquire)) return;
  if (!last_chance_) last_chance_ = Deadline(kLastChanceSeconds);
  if (board_->failed_in <= collectives_ || last_chance_->passed()) check();
}

Error Group::fail_in(uint64_t collective, Status status, const std::string& message) {
  // Whoever claims the note fills it in at once. Take over if it was killed in between.
  if (board_->failure_claimed.exchange(true)) {
    for (const Deadline patience(1); !patience.passed(); std::this_thread::yield()) {
      if (board_->failed) return board_->failure.error();
    }
  }
  board_->failure = FailureNote::of(status, message);
  board_->failed_in = collective;
  board_->failed = true;
  wake_sleepers();
  log(LogLevel::kError, message + describe_histories());
  return board_->failure.error();
}

CallSignature Group::claim_of(int rank) const {
  const Mailbox& box = mailbox(rank, round_);
  return {box.label_hash, box.signature, box.label};
}

std::string Group::describe_collective() const {
  return cat("collective ", collectives_, ", ", claim().describe());
}

std::string Group::describe_histories() const {
  std::map<std::string, std::vector<int>> ranks_by_history;
  for (int rank = 0; rank < size_; ++rank) {
    ranks_by_history[seat(rank).history.describe()].push_back(names_[rank]);
  }
  std::map<int, std::string> in_order;
  for (const auto& [history, ranks] : ranks_by_history) {
    in_order[ranks[0]] = cat("\n  the last calls of ", name_ranks(ranks), ":", history);
  }
  std::string text;
  for (const auto& [rank, part] : in_order) text += part;
  return text;
}

void Group::raise_mismatch(int a, const CallSignature& of_a, int b, const CallSignature& of_b) {
  job_.raise(Status::kMismatch,
             cat("collective ", collectives_, " differs between ranks: rank ", a, " called ",
                 of_a.describe(), ", rank ", b, " called ", of_b.describe(),
                 ". Every rank must make the same calls in the same order."));
}

}  // namespace shardwise::shm
