// The three kinds of round. rounds.hpp defines the terms. Costs are for W ranks on M machines.
//
// Each round starts its sends, lets the Agreement finish, and only then starts its receives. So if
// the ranks are in different calls, no message is received and no result is written.
#include "comm/multinode/rounds.hpp"

namespace shardwise::multinode {

Rounds::Rounds(ControlPlane& control, Agreement& agreement, int rank, size_t part_bytes)
    : control_(control),
      agreement_(agreement),
      group_(control.group()),
      queue_(control.queue()),
      machines_(control.machines()),
      rank_(rank),
      size_(machines_.ranks()),
      part_bytes_(part_bytes),
      slot_bytes_(size_ * part_bytes) {
  for (int slot = 0; slot < kRoundsInFlight; ++slot) {
    const size_t offset = Agreement::box_bytes(machines_.count()) + slot * slot_bytes_;
    slots_.push_back({.channel = round_channel(slot),
                      .outbox = queue_.outbox() + offset,
                      .inbox = queue_.inbox() + offset,
                      .write_results = nullptr});
  }
  if (group_.size() > 1) staging_ = group_.heap().allocate(2 * slot_bytes_);
}

// For each rank that it is the delegate of, a rank combines its machine's parts and sends that rank
// the partial. At the end it combines the M partials for itself. That is one local barrier, and one
// step on the wire in which each rank receives M - 1 messages.
size_t Rounds::reduce(const Parts& parts, const Reduction& reduction, Buffer result) {
  Slot& slot = free_slot();
  const Machines& machines = reduction.machines();
  const int here = machines.of(rank_);
  const size_t width = size_of(reduction.partial_dtype());
  stage_for_delegates(parts, machines);
  for (int step = 1; step < size_; ++step) {
    const int rank = (rank_ + step) % size_;
    if (machines.delegate(here, rank) != rank_) continue;
    std::byte* partial = slot.outbox + rank * part_bytes_;
    combine_local(parts, reduction, rank, partial);
    queue_.send(rank, slot.channel, partial, parts(rank).count * width);
  }
  void* own = parts(rank_).data;
  if (!reduction.is_own_partial(here)) {
    own = slot.inbox + here * part_bytes_;
    combine_local(parts, reduction, rank_, own);
  }

  agreement_.finish();
  std::vector<void*> partials(machines.count(), own);
  for (int machine = 0; machine < machines.count(); ++machine) {
    if (machine == here) continue;
    std::byte* partial = slot.inbox + machine * part_bytes_;
    queue_.receive(machines.delegate(machine, rank_), slot.channel, partial, result.count * width);
    partials[machine] = partial;
  }
  slot.write_results = [reduction, result, partials = std::move(partials)] {
    if (result.count > 0) reduction.combine_partials(partials, result);
  };
  return begun_++;
}

// A rank sends `own` to its delegate on every other machine, which shares it there at the end. That
// is one step on the wire in which each rank sends M - 1 messages, and one local barrier.
size_t Rounds::gather(ConstBuffer own, const Parts& parts) {
  Slot& slot = free_slot();
  const int here = machines_.of(rank_);
  copy_bytes(slot.outbox, own.data, own.bytes());
  for (int step = 1; step < machines_.count(); ++step) {
    const int delegate = machines_.delegate((here + step) % machines_.count(), rank_);
    queue_.send(delegate, slot.channel, slot.outbox, own.bytes());
  }

  agreement_.finish();
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || machines_.delegate(here, rank) != rank_) continue;
    const Buffer part = parts(rank);
    queue_.receive(rank, slot.channel, slot.inbox + offset_of(rank, part), part.bytes());
  }
  slot.write_results = [this, own, parts, &slot] { share_gathered(own, parts, slot.inbox); };
  return begun_++;
}

// This is one step of W - 1 messages. All that goes out is copied before anything is written.
size_t Rounds::direct(const Parts& outgoing, const Parts& incoming) {
  Slot& slot = free_slot();
  for (int step = 1; step < size_; ++step) {
    const int rank = (rank_ + step) % size_;
    const Buffer part = outgoing(rank);
    copy_bytes(slot.outbox + rank * part_bytes_, part.data, part.bytes());
    queue_.send(rank, slot.channel, slot.outbox + rank * part_bytes_, part.bytes());
  }

  agreement_.finish();
  copy_bytes(incoming(rank_).data, outgoing(rank_).data, incoming(rank_).bytes());
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    queue_.receive(rank, slot.channel, slot.inbox + rank * part_bytes_, incoming(rank).bytes());
  }
  slot.write_results = [this, incoming, &slot] {
    for (int rank = 0; rank < size_; ++rank) {
      const Buffer part = incoming(rank);
      if (rank != rank_) copy_bytes(part.data, slot.inbox + rank * part_bytes_, part.bytes());
    }
  };
  return begun_++;
}

void Rounds::end_through(size_t round) {
  for (; ended_ <= round; ++ended_) {
    Slot& slot = slots_[ended_ % kRoundsInFlight];
    control_.finish([this] { return group_.describe_collective(); }, slot.channel);
    slot.write_results();
  }
}

// The next call starts in the first slot again, which is then still in the cache.
void Rounds::end_all() {
  if (begun_ > 0) end_through(begun_ - 1);
  begun_ = 0;
  ended_ = 0;
}

// Returns the slot of the next round, after ending the round that had it.
Rounds::Slot& Rounds::free_slot() {
  if (begun_ >= kRoundsInFlight) end_through(begun_ - kRoundsInFlight);
  return slots_[begun_ % kRoundsInFlight];
}

// Stages the parts that other ranks of this machine combine, and waits for theirs.
void Rounds::stage_for_delegates(const Parts& parts, const Machines& machines) {
  const int here = machines.of(rank_);
  if (machines.members(here).size() == 1) return;
  ++stagings_;
  std::byte* own = staging(rank_);
  for (int rank = 0; rank < size_; ++rank) {
    if (machines.delegate(here, rank) == rank_) continue;
    const Buffer part = parts(rank);
    copy_bytes(own + rank * part_bytes_, part.data, part.bytes());
  }
  group_.barrier();
}

// Combines this machine's parts for `rank`, of which this rank is the delegate.
void Rounds::combine_local(const Parts& parts, const Reduction& reduction, int rank,
                           void* partial) {
  const Buffer part = parts(rank);
  if (part.count == 0) return;
  sources_.clear();
  for (const int member : reduction.machines().local_peers(rank_)) {
    sources_.push_back(member == rank_ ? part.data : staging(member) + rank * part_bytes_);
  }
  reduction.combine_ranks(sources_, part.count, partial);
}

// Ends a gather. Each rank stages the parts that it is the delegate for, and copies the others'.
void Rounds::share_gathered(ConstBuffer own, const Parts& parts, const std::byte* inbox) {
  const int here = machines_.of(rank_);
  const bool has_local_peers = group_.size() > 1;
  ++stagings_;
  for (int rank = 0; rank < size_; ++rank) {
    if (machines_.delegate(here, rank) != rank_) continue;
    const Buffer part = parts(rank);
    const void* data = rank == rank_ ? own.data : inbox + offset_of(rank, part);
    if (has_local_peers) copy_bytes(staging(rank_) + offset_of(rank, part), data, part.bytes());
    copy_bytes(part.data, data, part.bytes());
  }
  if (!has_local_peers) return;

  group_.barrier();
  for (int rank = 0; rank < size_; ++rank) {
    const int delegate = machines_.delegate(here, rank);
    if (delegate == rank_) continue;
    const Buffer part = parts(rank);
    copy_bytes(part.data, staging(delegate) + offset_of(rank, part), part.bytes());
  }
}

// Returns where a gathered part lies in a slot, or in a staging buffer.
size_t Rounds::offset_of(int rank, ConstBuffer part) const {
  return part.bytes() > part_bytes_ ? 0 : rank * part_bytes_;
}

// Returns the half of a local peer's staging buffer that is in use.
std::byte* Rounds::staging(int rank) const {
  return group_.heap().counterpart(staging_, machines_.local_rank(rank)) +
         stagings_ % 2 * slot_bytes_;
}

}  // namespace shardwise::multinode
