// Cuts each collective into rounds, and runs them. collectives.hpp defines the terms. Costs are for
// W ranks on M machines, and for n bytes in the call's `count` elements.
#include "comm/multinode/collectives.hpp"

#include "kernels/host/host_kernels.hpp"

#include <cstring>

namespace shardwise::multinode {
namespace {

constexpr size_t kCacheLine = 64;
// An all-reduce of at most this many bytes, for all ranks together, takes one round and not two:
// every rank reduces all of the data.
constexpr size_t kOneRoundBytes = size_t{32} << 10;

void copy(void* to, const void* from, size_t bytes) {
  if (to != nullptr && to != from && bytes > 0) std::memcpy(to, from, bytes);
}

Buffer part_of(const void* data, size_t first, size_t count, Dtype dtype) {
  return {data != nullptr ? element(data, first, dtype) : nullptr, count, dtype};
}

// Whether a machine's partial result can be stored without loss. If not, the ranks of a machine do
// not reduce among themselves first.
bool has_partials(Dtype dtype, Op op) {
  return !(op == Op::kAvg && is_integer(dtype)) && !(op == Op::kProd && size_of(dtype) == 2);
}

}  // namespace

Collectives::Collectives(ControlPlane& control, Kernels& kernels, int rank, size_t round_bytes)
    : control_(control),
      group_(control.group()),
      queue_(control.queue()),
      kernels_(kernels),
      machines_(control.machines()),
      one_rank_each_(Machines::one_rank_each(machines_.ranks())),
      rank_(rank),
      size_(machines_.ranks()),
      round_bytes_(round_bytes),
      offsets_(size_),
      scratch_(kernels.device().allocate(round_bytes / size_)) {
  if (group_.size() > 1) staging_ = group_.heap().allocate(2 * round_bytes);
}

void Collectives::run(const Collective& call, Dtype result) {
  compare_calls(call);
  if (call.kind == Kind::kReduceScatter) return reduce_scatter(call, result);
  if (call.pattern().reduces) return reduce_whole(call);
  copy_only(call);
}

// Checks that all ranks are in the same call, before any sends data. The ranks of each machine
// compare in shared memory, and then each leader sends its signature to every other leader. This is
// also a barrier. It costs two local barriers and one step of M - 1 messages for each leader.
void Collectives::compare_calls(const Collective& call) {
  group_.begin(call);
  group_.barrier();
  if (group_.rank() == 0) {
    const auto own = new (queue_.outbox()) shm::CallSignature(group_.own_signature());
    const auto theirs = reinterpret_cast<shm::CallSignature*>(queue_.inbox());
    for (int machine = 0; machine < machines_.count(); ++machine) {
      const int leader = machines_.leader(machine);
      if (leader == rank_) continue;
      queue_.receive(leader, Channel::kCollective, reinterpret_cast<std::byte*>(theirs + machine),
                     sizeof *own);
      queue_.send(leader, Channel::kCollective, queue_.outbox(), sizeof *own);
    }
    finish();
    theirs[machines_.of(rank_)] = *own;
    for (int machine = 1; machine < machines_.count(); ++machine) {
      if (theirs[machine].agrees_with(theirs[0])) continue;
      group_.raise_mismatch(0, theirs[0], machines_.leader(machine), theirs[machine]);
    }
  }
  group_.barrier();
}

// Runs a reduce-scatter. A machine with L ranks sends (W - L) n bytes, or twice that if 16-bit
// values travel as fp32 sums.
void Collectives::reduce_scatter(const Collective& call, Dtype result) {
  const size_t chunk = round_count(call.dtype);
  for (size_t first = 0; first < call.count; first += chunk) {
    const size_t count = std::min(chunk, call.count - first);
    reduce_round(
        [&](int rank) { return part_of(call.send, rank * call.count + first, count, call.dtype); },
        call.op, part_of(call.recv, first, count, result));
  }
}

// Runs an all-reduce or a reduce. Each rank reduces one W-th of a chunk, its share, and then passes
// the result on. In an all-reduce a machine thus sends 2n (M - 1) / M bytes.
void Collectives::reduce_whole(const Collective& call) {
  const bool to_all = call.kind == Kind::kAllReduce;
  if (to_all && call.count > 0 && call.count <= kOneRoundBytes / size_of(call.dtype) / size_) {
    return reduce_round([&](int) { return part_of(call.send, 0, call.count, call.dtype); }, call.op,
                        {call.recv, call.count, call.dtype});
  }
  const size_t chunk = round_count(call.dtype) * size_;
  for (size_t first = 0; first < call.count; first += chunk) {
    const size_t count = std::min(chunk, call.count - first);
    const size_t each = divide_up(count, size_);
    const auto share = [&](const void* data, int rank) {
      const size_t start = std::min(rank * each, count);
      return part_of(data, first + start, std::min(each, count - start), call.dtype);
    };
    const auto results = [&](int rank) {
      return call.receives(rank_) ? share(call.recv, rank) : Buffer{};
    };
    Buffer own = share(call.recv, rank_);
    if (!call.receives(rank_)) own.data = scratch_.data();
    reduce_round([&](int rank) { return share(call.send, rank); }, call.op, own);
    if (to_all) {
      gather_round(own, results);
    } else {
      direct_round([&](int rank) { return rank == call.root ? own : Buffer{}; }, results);
    }
  }
}

// Runs a collective that reduces nothing. Data that all ranks receive goes to each machine once.
// Other data goes straight to its rank.
void Collectives::copy_only(const Collective& call) {
  const Pattern& pattern = call.pattern();
  const bool goes_to_all = !pattern.sliced_send && !pattern.root_receives;
  const size_t chunk = round_count(call.dtype) * (call.kind == Kind::kBroadcast ? size_ : 1);
  for (size_t first = 0; first < call.count; first += chunk) {
    const size_t count = std::min(chunk, call.count - first);
    const auto outgoing = [&](int peer) { return call.outgoing(rank_, peer, first, count); };
    const auto incoming = [&](int peer) { return call.incoming(rank_, peer, first, count); };
    if (goes_to_all) {
      gather_round(outgoing(rank_), incoming);
    } else {
      direct_round(outgoing, incoming);
    }
  }
}

// Reduces all ranks' parts for this rank into `result`:
//
// 1. Each rank stages the parts that it is not the delegate for, and waits for its local peers.
// 2. For each rank that it is the delegate of, it combines its machine's parts in rank order, and
//    sends that rank the partial result. Sums of 16-bit values are widened to fp32.
// 3. It combines the M partial results for itself in the order of the machines, and rounds once.
//
// That is one local barrier, and one step on the wire in which each rank receives M - 1 messages.
void Collectives::reduce_round(const Parts& parts, Op op, Buffer result) {
  const Dtype dtype = parts(rank_).dtype;
  const Machines& machines = has_partials(dtype, op) ? machines_ : one_rank_each_;
  const bool widens = size_of(dtype) == 2 && machines.count() < size_ && op <= Op::kAvg;
  const Dtype partial = widens ? Dtype::kF32 : dtype;
  const int here = machines.of(rank_);
  const size_t own_bytes = result.count * size_of(partial);
  const auto from = [&](int machine) {
    return queue_.inbox() + machine * round_up(own_bytes, kCacheLine);
  };
  for (int machine = 0; machine < machines.count(); ++machine) {
    if (machine == here) continue;
    queue_.receive(machines.delegate(machine, rank_), Channel::kCollective, from(machine),
                   own_bytes);
  }

  lay_out(parts, partial);
  if (machines.members(here).size() > 1) {
    ++staged_rounds_;
    for (int rank = 0; rank < size_; ++rank) {
      const Buffer part = parts(rank);
      if (machines.delegate(here, rank) == rank_) continue;
      copy(staging(rank_) + offsets_[rank], part.data, part.bytes());
    }
    group_.barrier();
  }
  // This rank's own part comes last, so that it is combined while the others are on the wire.
  for (int step = 1; step <= size_; ++step) {
    const int rank = (rank_ + step) % size_;
    const Buffer part = parts(rank);
    if (machines.delegate(here, rank) != rank_ || part.count == 0) continue;
    sources_.clear();
    for (const int member : machines.members(here)) {
      sources_.push_back(member == rank_ ? part.data : staging(member) + offsets_[rank]);
    }
    std::byte* sum = rank == rank_ ? from(here) : queue_.outbox() + offsets_[rank];
    combine(sources_, dtype, op == Op::kAvg ? Op::kSum : op, {sum, part.count, partial});
    if (rank != rank_) queue_.send(rank, Channel::kCollective, sum, part.count * size_of(partial));
  }
  finish();

  sources_.clear();
  for (int machine = 0; machine < machines.count(); ++machine) sources_.push_back(from(machine));
  if (result.count > 0) combine(sources_, partial, op, result);
}

// Gives all ranks each rank's part. A rank sends `own` to its delegate on every other machine. Each
// delegate stages what it receives, and after a local barrier the others there copy it. That is one
// step on the wire, in which each rank sends M - 1 messages.
void Collectives::gather_round(ConstBuffer own, const Parts& parts) {
  const int here = machines_.of(rank_);
  const bool has_local_peers = group_.size() > 1;
  lay_out(parts, Dtype::kU8);
  ++staged_rounds_;
  const auto take = [&](int rank, const void* data) {
    const Buffer part = parts(rank);
    if (has_local_peers) copy(staging(rank_) + offsets_[rank], data, part.bytes());
    copy(part.data, data, part.bytes());
  };
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || machines_.delegate(here, rank) != rank_) continue;
    std::byte* data = queue_.inbox() + offsets_[rank];
    queue_.receive(rank, Channel::kCollective, data, parts(rank).bytes(),
                   [&take, rank, data] { take(rank, data); });
  }
  copy(queue_.outbox(), own.data, own.bytes());
  for (int step = 1; step < machines_.count(); ++step) {
    queue_.send(machines_.delegate((here + step) % machines_.count(), rank_), Channel::kCollective,
                queue_.outbox(), own.bytes());
  }
  take(rank_, own.data);
  finish();

  if (!has_local_peers) return;
  group_.barrier();
  for (int rank = 0; rank < size_; ++rank) {
    const int delegate = machines_.delegate(here, rank);
    const Buffer part = parts(rank);
    if (delegate != rank_) copy(part.data, staging(delegate) + offsets_[rank], part.bytes());
  }
}

// Sends each rank its part, and receives one from each, in one step of W - 1 messages. All that
// goes out is copied before anything comes in, so the two may be the same memory.
void Collectives::direct_round(const Parts& outgoing, const Parts& incoming) {
  const size_t slot = round_bytes_ / size_ / kCacheLine * kCacheLine;
  for (int step = 1; step < size_; ++step) {
    const int rank = (rank_ + step) % size_;
    const Buffer in = incoming(rank);
    const Buffer out = outgoing(rank);
    std::byte* data = queue_.inbox() + rank * slot;
    queue_.receive(rank, Channel::kCollective, data, in.bytes(),
                   [in, data] { copy(in.data, data, in.bytes()); });
    copy(queue_.outbox() + rank * slot, out.data, out.bytes());
    queue_.send(rank, Channel::kCollective, queue_.outbox() + rank * slot, out.bytes());
  }
  copy(incoming(rank_).data, outgoing(rank_).data, incoming(rank_).bytes());
  finish();
}

// Reduces `sources`, of type `from`, in order into `result`. Into a wider type it can only sum.
// Into a narrower one it overwrites the first source.
void Collectives::combine(std::vector<void*>& sources, Dtype from, Op op, Buffer result) {
  if (size_of(from) < size_of(result.dtype)) {
    for (void* source : sources) {
      kernels_.convert({source, result.count, from}, result, {1, source != sources[0]}, {});
    }
    return;
  }
  void* total = from == result.dtype ? result.data : sources[0];
  host::combine(*static_cast<HostDevice&>(kernels_.device()).pool(),
                {sources, {&total, 1}, result.count, from, op, size_});
  if (from != result.dtype) kernels_.convert({total, result.count, from}, result, {}, {});
}

// Returns the most elements that a part may have. 16-bit ones get the room to widen to fp32.
size_t Collectives::round_count(Dtype dtype) const {
  const size_t width = size_of(dtype) == 2 ? sizeof(float) : size_of(dtype);
  return round_bytes_ / size_ / kCacheLine * kCacheLine / width;
}

// Sets `offsets_`, with room for each part as `dtype` if that is wider than its own type.
void Collectives::lay_out(const Parts& parts, Dtype dtype) {
  size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Buffer part = parts(rank);
    offsets_[rank] = offset;
    offset += round_up(std::max(part.bytes(), part.count * size_of(dtype)), kCacheLine);
  }
}

// Returns the half of a local peer's staging buffer that this round uses.
std::byte* Collectives::staging(int rank) const {
  return group_.heap().counterpart(staging_, machines_.local_rank(rank)) +
         staged_rounds_ % 2 * round_bytes_;
}

void Collectives::finish() {
  control_.finish([this] { return group_.describe_collective(); });
}

}  // namespace shardwise::multinode
