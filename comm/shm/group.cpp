#include "comm/shm/group.hpp"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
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

Group::Group(const Membership& membership)
    : rank_(membership.rank),
      size_(membership.size),
      timeout_(membership.timeout),
      process_(this_process()),
      segment_(rendezvous(membership, board_bytes(size_))),
      mapping_(segment_.map(0, board_bytes(size_))),
      board_(mapping_.data<Board>()),
      seats_(reinterpret_cast<Seat*>(board_ + 1)),
      heap_(segment_, board_bytes(size_), rank_, size_) {
  seat(rank_).process = process_;
}

Group::~Group() {
  if (this_process() != process_) return;  // A forked child does not speak for its parent.
  seat(rank_).left = true;
  wake_sleepers();
}

void Group::begin(const Collective& call) {
  check();
  ++collectives_;
  call_ = &call;
  label_hash_ = call.label.empty() ? 0 : static_cast<uint32_t>(fingerprint(call.label)) | 1;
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
           [this] { return cat("collective ", collectives_, ", ", describe_call(rank_)); }});
  }
  // Whoever came last gets here without sleeping.
  wake_sleepers();

  for (int peer = 0; peer < size_; ++peer) {
    const Mailbox& theirs = mailbox(peer, round_);
    if (peer != rank_ && (theirs.signature != *call_ || theirs.label_hash != label_hash_)) {
      raise_mismatch();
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
  const Deadline deadline(timeout_);
  for (Deadline patrol(kPatrolSeconds);;) {
    const uint32_t bell = board_->bell.fetch_or(1) | 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (awaited.ready()) return;
    check();
    if (patrol.passed() || deadline.passed()) {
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
    const Presence state = presence(peer);
    // Ask again: it may have done its part just before it went.
    if (!awaited.missing(peer)) continue;
    if (state != Presence::kHere) {
      raise(Status::kPeer, cat("rank ", peer, " ", describe(state), " while rank ", rank_,
                               " waited for it in ", awaited.describe()));
    }
    late.push_back(peer);
  }
  if (!timed_out || late.empty()) return;
  raise(Status::kTimeout,
        cat(name_ranks(late), " did not arrive within ", timeout_, " s while rank ", rank_,
            " waited in ", awaited.describe(), ". If it is only slow, raise SHARDWISE_TIMEOUT."));
}

Roster::Presence Group::presence(int rank) {
  // A process cannot see its own locks, and its ranks live as long as it does.
  const bool alive = segment_.is_claimed_by_another(rank) || seat(rank).process == process_;
  if (seat(rank).left) return Presence::kLeft;
  return alive ? Presence::kHere : Presence::kDead;
}

Error Group::fail_all(Status status, const std::string& message) {
  // Whoever claims the note fills it in at once. Take over if it was killed in between.
  if (board_->failure_claimed.exchange(true)) {
    for (const Deadline patience(1); !patience.passed(); std::this_thread::yield()) {
      if (board_->failed) return board_->failure.error();
    }
  }
  board_->failure = FailureNote::of(status, message);
  board_->failed = true;
  wake_sleepers();
  log(LogLevel::kError, message);
  return board_->failure.error();
}

std::string Group::describe_call(int rank) const {
  const Mailbox& box = mailbox(rank, round_);
  return box.label_hash != 0 ? box.label.data() : box.signature.describe();
}

// Every rank sees the same difference, so none goes on and the mailboxes stay as they are.
void Group::raise_mismatch() {
  const Mailbox& first = mailbox(0, round_);
  int other = 1;
  while (mailbox(other, round_).signature == first.signature &&
         mailbox(other, round_).label_hash == first.label_hash) {
    ++other;
  }
  raise(Status::kMismatch,
        cat("collective ", collectives_, " differs between ranks: rank 0 called ", describe_call(0),
            ", rank ", other, " called ", describe_call(other),
            ". Every rank must make the same calls in the same order."));
}

}  // namespace shardwise::shm
