// The ranks round a segment, and the two primitives that hold all waiting and memory ordering
// between them: meet, and signal with await.
#pragma once

#include "comm/exit_hook.hpp"
#include "comm/shm/header.hpp"
#include "comm/shm/segment.hpp"
#include "comm/transport.hpp"

namespace shardwise::shm {

// Runs whenever a rank comes out of a meeting. Tests set it to hold a rank back there.
inline void (*after_meeting)() = nullptr;

// Runs now and then in a rank that sleeps until others come.
inline std::atomic<void (*)()> while_asleep = nullptr;

class Group final : public HealthMonitor {
 public:
  // Collective. If the group is one machine of a job, `names` are its ranks' numbers there, and
  // `job` is told of its failures.
  explicit Group(const Membership& membership, std::vector<int> names = {},
                 HealthMonitor* job = nullptr);
  ~Group() { leave(); }
  void leave();

  int rank() const { return rank_; }
  int size() const { return size_; }
  Heap& heap() { return heap_; }
  RankSlot& seat(int rank) const { return seats_[rank]; }

  // Starts a collective, which is one or more rounds.
  void begin(const Collective& call);
  void begin(const Exchange& exchange);
  // Of the collective that has begun, after a round of it.
  CallSignature claim() const { return claim_of(rank_); }
  std::string describe_collective() const;
  // These ranks are the job's.
  [[noreturn]] void raise_mismatch(int a, const CallSignature& of_a, int b,
                                   const CallSignature& of_b);
  // For the next round's `bytes` of data.
  std::byte* outgoing(size_t bytes) const { return mailbox(rank_, round_ + 1).payload(bytes); }
  // Ends a round: waits until all ranks have, and checks that they are in the same collective.
  // What each wrote before, anywhere, is visible to all after.
  void meet();
  // What a rank sent in the last round. It stays until we next meet.
  const std::byte* incoming(int rank, size_t bytes) const {
    return mailbox(rank, round_).payload(bytes);
  }

  struct Awaited {
    // Whether the wait is over. It reads flags with `observe`.
    std::function<bool()> ready;
    // Whether a rank holds it up.
    std::function<bool(int)> missing;
    std::function<std::string()> describe;
  };
  // Spins briefly, then sleeps. Throws if a missing rank is gone, any rank fails, or time runs out.
  void await(const Awaited& awaited);
  void signal(std::atomic<uint32_t>& flag, uint32_t value);
  static uint32_t observe(const std::atomic<uint32_t>& flag) {
    return flag.load(std::memory_order_acquire);
  }

  void check() const override {
    if (board_->failed.load(std::memory_order_acquire)) throw board_->failure.error();
  }
  std::optional<PeerExit> absence(int rank) override;
  Error fail_all(Status status, const std::string& message) override {
    return fail_in(seat(rank_).history.collectives(), status, message);
  }
  Error fail_in(uint64_t collective, Status status, const std::string& message);
  uint64_t failed_in() const { return board_->failed_in; }
  // As `check`, within a wait. A collective that the failing rank had finished gets a moment to
  // finish here too, so that the error comes from the call that it is about.
  void check_in_call();

 private:
  // Two ranks swap mailboxes, so that each writes to lines that its cache got by reading them.
  Mailbox& mailbox(int rank, uint32_t round) const {
    return seats_[size_ == 2 ? rank ^ (round / 2 % 2) : rank].mailboxes[round % 2];
  }
  bool has_arrived(int rank) const { return observe(mailbox(rank, round_).round) == round_; }
  void wake_sleepers();
  void sleep_until(const Awaited& awaited);
  void check_missing(const Awaited& awaited, bool timed_out);
  CallSignature claim_of(int rank) const;
  std::string describe_histories() const;

  int rank_;
  int size_;
  std::vector<int> names_;
  HealthMonitor& job_;
  uint64_t process_;
  Segment segment_;
  Memory mapping_;
  Board* board_;
  RankSlot* seats_;
  Heap heap_;
  uint32_t round_ = 0;
  uint64_t collectives_ = 0;
  const Collective* call_ = nullptr;
  uint32_t label_hash_ = 0;
  std::optional<Deadline> last_chance_;
  ExitHook exit_hook_{[this] { leave(); }, false};
};

}  // namespace shardwise::shm
