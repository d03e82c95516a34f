// Computes a small collective from the gathered inputs, and cuts a large one into rounds. Costs are
// for W ranks on M machines, and for n bytes in the call's `count` elements.
#include "comm/multinode/collectives.hpp"

namespace shardwise::multinode {
namespace {

// A range of a call's `count` elements.
struct Chunk {
  size_t first;
  size_t count;

  Buffer of(const void* data, Dtype dtype) const {
    return {data != nullptr ? element(data, first, dtype) : nullptr, count, dtype};
  }
};

// Cuts `count` elements into the fewest chunks of at most `most`, all of about one size. They
// start at a codec's blocks.
class Chunks {
 public:
  Chunks(size_t count, size_t most)
      : count_(count),
        each_(std::min(most, round_up(divide_up(count, divide_up(count, most)), kBlockSize))) {}

  size_t size() const { return divide_up(count_, each_); }
  Chunk operator[](size_t index) const {
    return {.first = index * each_, .count = std::min(each_, count_ - index * each_)};
  }

 private:
  size_t count_;
  size_t each_;
};

// Returns the W-th of a chunk that a rank reduces.
Chunk share_of(Chunk chunk, int rank, int ranks) {
  const size_t each = divide_up(chunk.count, ranks);
  const size_t start = std::min(rank * each, chunk.count);
  return {.first = chunk.first + start, .count = std::min(each, chunk.count - start)};
}

}  // namespace

Collectives::Collectives(ControlPlane& control, Kernels& kernels, int rank, size_t part_bytes)
    : kernels_(kernels),
      levels_(control.machines(), rank),
      one_rank_each_(Machines::one_rank_each(control.machines().ranks())),
      levels_apart_(one_rank_each_, rank),
      rank_(rank),
      size_(control.machines().ranks()),
      part_bytes_(part_bytes),
      agreement_(control, rank),
      rounds_(control, agreement_, rank, part_bytes),
      share_(kernels.device().allocate(part_bytes)) {}

void Collectives::run(const Collective& call, Dtype result, const EncodedRows& addends) {
  agreement_.start(call, addends.rows == 0);
  const bool reduces = call.pattern().reduces;
  if (agreement_.carries_inputs()) {
    agreement_.finish();
    if (call.count == 0 || !call.receives(rank_)) return;
    return reduces ? reduce_carried(call, result) : copy_carried(call);
  }
  if (call.kind == Kind::kReduceScatter) {
    reduce_scatter(call, result, addends);
  } else if (reduces) {
    reduce_whole(call);
  } else {
    copy_only(call);
  }
  rounds_.end_all();
}

void Collectives::copy_carried(const Collective& call) {
  for (int peer = 0; peer < size_; ++peer) {
    if (!call.sends(peer)) continue;
    const Buffer to = call.incoming(rank_, peer, 0, call.count);
    copy_bytes(to.data, carried_input(call, peer), to.bytes());
  }
}

void Collectives::reduce_carried(const Collective& call, Dtype result) {
  const Reduction reduction = reduction_of(call);
  const Machines& machines = reduction.machines();
  const size_t partial_bytes = call.count * size_of(reduction.partial_dtype());
  partial_memory_.resize(std::max(partial_memory_.size(), machines.count() * partial_bytes));
  partials_.clear();
  for (int machine = 0; machine < machines.count(); ++machine) {
    sources_.clear();
    for (const int rank : machines.members(machine)) {
      sources_.push_back(const_cast<std::byte*>(carried_input(call, rank)));
    }
    if (reduction.is_own_partial(sources_.size())) {
      partials_.push_back(sources_[0]);
      continue;
    }
    partials_.push_back(&partial_memory_[machine * partial_bytes]);
    reduction.combine_ranks(sources_, call.count, partials_.back());
  }
  reduction.combine_partials(partials_, {call.recv, call.count, result});
}

// Runs a reduce-scatter. A machine with L ranks sends (W - L) n bytes, or twice that if 16-bit
// values travel as fp32 sums.
void Collectives::reduce_scatter(const Collective& call, Dtype result, const EncodedRows& addends) {
  const Chunks chunks(call.count, reduced_part_count(reduction_of(call, addends)));
  for (size_t i = 0; i < chunks.size(); ++i) {
    const Chunk chunk = chunks[i];
    rounds_.next().reduce_scatter(
        [&call, this, chunk](int rank) {
          return call.outgoing(rank_, rank, chunk.first, chunk.count);
        },
        reduction_of(call, addends.from(chunk.first)), chunk.of(call.recv, result));
  }
}

// Runs an all-reduce or a reduce. Each rank reduces one W-th of a chunk, its share, and then passes
// the result on. In an all-reduce a machine thus sends 2n (M - 1) / M bytes. The next chunk's
// reduction begins first, so that the wire has work while this one's ends.
void Collectives::reduce_whole(const Collective& call) {
  const Chunks chunks(call.count, reduced_part_count(reduction_of(call)) * size_);
  const auto shares = [&call, this](Chunk chunk, const void* data) {
    return [=, &call, this](int rank) { return share_of(chunk, rank, size_).of(data, call.dtype); };
  };
  const auto own_result = [&](Chunk chunk) {
    const size_t count = share_of(chunk, rank_, size_).count;
    return call.receives(rank_) ? shares(chunk, call.recv)(rank_)
                                : Buffer{share_.data(), count, call.dtype};
  };
  const auto begin_reduction = [&](Chunk chunk) {
    rounds_.next().reduce_scatter(shares(chunk, call.send), reduction_of(call), own_result(chunk));
    return rounds_.begun();
  };

  size_t through_next = begin_reduction(chunks[0]);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const size_t through_this = through_next;
    if (i + 1 < chunks.size()) through_next = begin_reduction(chunks[i + 1]);
    rounds_.end_first(through_this);
    const Buffer own = own_result(chunks[i]);
    if (call.kind == Kind::kAllReduce) {
      rounds_.next().all_gather(levels_, own, shares(chunks[i], call.recv));
      continue;
    }
    const Chunk received = call.receives(rank_) ? chunks[i] : Chunk{};
    rounds_.next().direct([&](int rank) { return rank == call.root ? own : Buffer{}; },
                          shares(received, call.recv));
  }
}

// Runs a collective that reduces nothing. Data that all ranks receive goes to each machine once.
// Other data goes straight to its rank.
void Collectives::copy_only(const Collective& call) {
  const Pattern& pattern = call.pattern();
  const bool goes_to_all = !pattern.sliced_send && !pattern.root_receives;
  const size_t most_bytes =
      call.kind == Kind::kBroadcast ? std::min(size_ * part_bytes_, kMaxMessageBytes) : part_bytes_;
  const Chunks chunks(call.count, most_bytes / size_of(call.dtype));
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto outgoing = [&call, this, chunk = chunks[i]](int peer) {
      return call.outgoing(rank_, peer, chunk.first, chunk.count);
    };
    const auto incoming = [&call, this, chunk = chunks[i]](int peer) {
      return call.incoming(rank_, peer, chunk.first, chunk.count);
    };
    if (goes_to_all) {
      rounds_.next().all_gather(levels_, outgoing(rank_), incoming);
    } else {
      rounds_.next().direct(outgoing, incoming);
    }
  }
}

Reduction Collectives::reduction_of(const Collective& call, const EncodedRows& addends) const {
  return {kernels_, levels_, levels_apart_, call, addends};
}

// Returns the part of a peer's carried input that is for this rank.
const std::byte* Collectives::carried_input(const Collective& call, int peer) const {
  return agreement_.input_of(peer) + (call.pattern().sliced_send ? rank_ * call.bytes() : 0);
}

// Returns the most elements in a part of a reduction, whose partials may have a wider type.
size_t Collectives::reduced_part_count(const Reduction& reduction) const {
  return part_bytes_ / size_of(reduction.partial_dtype());
}

}  // namespace shardwise::multinode
