// The ranks that share a segment, and their barrier, which holds all the waiting and memory
// ordering of the collectives. Sends and receives are in shm_link.hpp.
//
// A collective is one or more *rounds*, each of which ends in the barrier. A rank writes its data
// and the call's signature to its mailbox, stores the round's number there with release order, and
// waits until it reads that number, with acquire order, in every other mailbox. It then compares
// the signatures, so a mismatch is found at no extra cost. With W ranks a barrier is one step, in
// which each rank writes one flag and reads W - 1. Rounds alternate between two mailboxes, because
// a rank can be at most one round ahead of a peer that still reads the previous one.
//
// A wait first spins, then yields, and then sleeps on a futex. Only a sleeping rank looks for dead
// peers and for the timeout: see `check_missing`.
#pragma once

#include "comm/exit_hook.hpp"
#include "comm/shm/header.hpp"
#include "comm/shm/segment.hpp"
#include "comm/transport.hpp"

namespace shardwise::shm {

// If set, a sleeping rank calls this each time that it wakes. MPI needs it to make progress.
inline std::atomic<void (*)()> while_asleep = nullptr;

class Group final : public HealthMonitor {
 public:
  // Joins the group. Collective. If the group is one machine of a larger job, `job_ranks` gives its
  // ranks' numbers in that job, and its failures are reported to `job`.
  explicit Group(const Membership& membership, std::vector<int> job_ranks = {},
                 HealthMonitor* job = nullptr);
  ~Group() { leave(); }
  // Tells the peers that this rank has left in order.
  void leave();

  int rank() const { return rank_; }
  int size() const { return size_; }
  Heap& heap() { return heap_; }
  const Heap& heap() const { return heap_; }
  RankSlot& slot(int rank) const { return slots_[rank]; }
  NoteSlot& note_slot(int from, int to) const {
    return reinterpret_cast<NoteSlot*>(slots_ + size_)[from * size_ + to];
  }

  // Starts a call, and records it in this rank's history.
  void begin(const Collective& call);
  void begin(const Exchange& exchange);
  // This rank's signature of the current collective, once a round of it has ended.
  CallSignature own_signature() const { return signature_of(rank_); }
  std::string describe_collective() const;
  // Reports that ranks `a` and `b`, as the job numbers them, are in different collectives.
  [[noreturn]] void raise_mismatch(int a, const CallSignature& of_a, int b,
                                   const CallSignature& of_b);
  // Where to write `bytes` of data for the round that the next barrier ends.
  std::byte* outgoing(size_t bytes) const { return mailbox(rank_, round_ + 1).payload(bytes); }
  // Ends a round: waits for all ranks, and checks that they are in the same collective. Whatever a
  // rank wrote before it, anywhere, is visible to all after it.
  void barrier();
  // What `rank` wrote in the last round. It stays valid until this rank's next barrier.
  const std::byte* incoming(int rank, size_t bytes) const {
    return mailbox(rank, round_).payload(bytes);
  }

  void check() const override {
    if (header_->failed.load(std::memory_order_acquire)) throw header_->failure.error();
  }
  std::optional<PeerExit> exit_of(int rank) override;
  PassLog& passes() override { return slot(rank_).passes; }
  bool has_missed_pass(uint64_t position) override;
  Error fail_all(Status status, const std::string& message) override {
    return fail_in(slot(rank_).history.collectives(), status, message);
  }
  // As `fail_all`, for a failure that happened in the collective of the given number.
  Error fail_in(uint64_t collective, Status status, const std::string& message);
  uint64_t failed_in() const { return header_->failed_in; }
  // Throws the first failure, for use inside a wait. A collective that the failing rank had
  // finished gets a moment to finish here too, so that the error comes from the call that it is
  // about.
  void check_in_call();

 private:
  // Returns a rank's mailbox for a round. In a group of two the ranks swap mailboxes every other
  // round, so that each writes to lines that its cache already has from reading them.
  Mailbox& mailbox(int rank, uint32_t round) const {
    return slots_[size_ == 2 ? rank ^ (round / 2 % 2) : rank].mailboxes[round % 2];
  }
  bool has_arrived(int rank) const {
    return mailbox(rank, round_).round.load(std::memory_order_acquire) == round_;
  }
  void wake_everyone();
  void await(const std::function<bool()>& all_arrived);
  void check_missing(bool timed_out);
  CallSignature signature_of(int rank) const;
  std::string describe_histories() const;

  int rank_;
  int size_;
  std::vector<int> job_ranks_;
  HealthMonitor& job_;
  uint64_t process_;
  Segment segment_;
  Memory mapping_;
  Header* header_;
  RankSlot* slots_;
  Heap heap_;
  uint32_t round_ = 0;
  uint64_t collectives_ = 0;
  const Collective* call_ = nullptr;
  uint32_t label_hash_ = 0;
  std::optional<Deadline> finish_deadline_;
  ExitHook exit_hook_{[this] { leave(); }, false};
};

}  // namespace shardwise::shm
