// Each round starts its sends, lets the Agreement finish, and only then starts its receives. So if
// the ranks are in different calls, no result is written. Costs are for W ranks on M machines.
#include "comm/multinode/round.hpp"

namespace shardwise::multinode {

// This takes one local barrier, and one step on the wire in which each rank receives M - 1 parts.
void Round::reduce_scatter(const Parts& parts, const Reduction& reduction, Buffer result) {
  parts_ = parts;
  reduction_.emplace(reduction);
  own_ = result;
  reduction.levels().reduce_scatter(*this);
}

// This takes one step on the wire in which each rank sends M - 1 parts, and one local barrier.
void Round::all_gather(const TwoLevels& levels, ConstBuffer own, const Parts& parts) {
  parts_ = parts;
  own_ = {const_cast<void*>(own.data), own.count, own.dtype};
  levels.all_gather(*this);
}

// This is one step of W - 1 messages. All that goes out is copied before anything is written.
void Round::direct(const Parts& outgoing, const Parts& incoming) {
  const int size = control_.machines().ranks();
  for (int step = 1; step < size; ++step) {
    const int rank = (rank_ + step) % size;
    const Buffer part = outgoing(rank);
    copy_bytes(slot_.outbox + offset_of(rank), part.data, part.bytes());
    send(rank, slot_.outbox + offset_of(rank), part.bytes());
  }

  begin_receiving();
  copy_bytes(incoming(rank_).data, outgoing(rank_).data, incoming(rank_).bytes());
  for (int rank = 0; rank < size; ++rank) {
    if (rank != rank_) receive(rank, slot_.inbox + offset_of(rank), incoming(rank).bytes());
  }
  parts_ = incoming;
  at_end_ = [this, size] {
    for (int rank = 0; rank < size; ++rank) {
      const Buffer part = parts_(rank);
      if (rank != rank_) copy_bytes(part.data, slot_.inbox + offset_of(rank), part.bytes());
    }
  };
}

void Round::end() {
  control_.finish([this] { return control_.group().describe_collective(); }, slot_.channel);
  at_end_();
}

// Each rank stages the parts of which it is not the root, and combines the others into its outbox.
void Round::reduce_in_memory(const Level& level) {
  if (level.size() > 1) {
    staging_.turn();
    std::byte* staged = staging_.of(level.own_number());
    for (const int slice : level.slices()) {
      if (level.root(slice) == rank_) continue;
      const Buffer part = parts_(slice);
      copy_bytes(staged + offset_of(slice), part.data, part.bytes());
    }
    control_.group().barrier();
  }

  const bool is_own_partial = reduction_->is_own_partial(level.size());
  own_partial_ = is_own_partial ? parts_(rank_).data : slot_.outbox + offset_of(rank_);
  if (reduction_->is_encoded()) own_partial_ = own_.data;
  sources_.resize(level.size());
  for (const int slice : level.slices()) {
    if (level.root(slice) != rank_ || (slice == rank_ && is_own_partial)) continue;
    const Buffer part = parts_(slice);
    if (part.count == 0) continue;
    const EncodedBuffer message = reduction_->message(slot_.outbox + offset_of(slice), part.count);
    const bool encodes = reduction_->is_encoded() && slice != rank_;
    if (encodes && level.size() == 1) {
      host::encode(part, message);
      continue;
    }
    for (int number = 0; number < level.size(); ++number) {
      const bool is_own = number == level.own_number();
      sources_[number] = is_own ? part.data : staging_.of(number) + offset_of(slice);
    }
    reduction_->combine_ranks(sources_, part.count, slice == rank_ ? own_partial_ : message.data);
    if (encodes) host::encode({message.data, part.count, Dtype::kF32}, message);
  }
}

// Each rank sends its partials to their roots, and at the end combines those of its own slice.
void Round::reduce_on_wire(const Level& level) {
  const auto bytes_of = [this](ConstBuffer part) {
    return reduction_->message(nullptr, part.count).stored().bytes();
  };
  for (const int slice : level.slices()) {
    const int root = level.root(slice);
    if (root != rank_) send(root, slot_.outbox + offset_of(slice), bytes_of(parts_(slice)));
  }

  begin_receiving();
  sources_.assign(level.size(), own_partial_);
  for (int number = 0; number < level.size(); ++number) {
    if (number == level.own_number()) continue;
    std::byte* partial = slot_.inbox + offset_of(number);
    receive(level.member(rank_, number), partial, bytes_of(own_));
    sources_[number] = partial;
  }
  at_end_ = [this, own_number = level.own_number()] {
    if (own_.count == 0) return;
    if (reduction_->is_encoded()) return reduction_->keep_addends(sources_, own_number, own_.count);
    reduction_->combine_partials(sources_, own_);
  };
}

// Each rank sends its own part to that slice's other members, and receives those of its others.
void Round::broadcast_on_wire(const Level& level) {
  copy_bytes(slot_.outbox, own_.data, own_.bytes());
  for (int step = 1; step < level.size(); ++step) {
    const int number = (level.own_number() + step) % level.size();
    send(level.member(rank_, number), slot_.outbox, own_.bytes());
  }

  begin_receiving();
  for (const int slice : level.slices()) {
    const int root = level.root(slice);
    const Buffer part = parts_(slice);
    if (root != rank_) receive(root, slot_.inbox + offset_of(slice, part), part.bytes());
  }
}

// Each rank stages the parts of which it is the root, and copies the others from their roots.
void Round::broadcast_in_memory(const Level& level) {
  const bool has_peers = level.size() > 1;
  if (has_peers) staging_.turn();
  for (const int slice : level.slices()) {
    if (level.root(slice) != rank_) continue;
    const Buffer part = parts_(slice);
    const size_t offset = offset_of(slice, part);
    const void* data = slice == rank_ ? own_.data : slot_.inbox + offset;
    if (has_peers) copy_bytes(staging_.of(level.own_number()) + offset, data, part.bytes());
    copy_bytes(part.data, data, part.bytes());
  }
  if (!has_peers) return;

  control_.group().barrier();
  for (const int slice : level.slices()) {
    if (level.root(slice) == rank_) continue;
    const Buffer part = parts_(slice);
    const std::byte* staged = staging_.of(level.root_number(slice)) + offset_of(slice, part);
    copy_bytes(part.data, staged, part.bytes());
  }
}

void Round::send(int peer, std::byte* data, size_t bytes) {
  if (agreement_.enclose(peer, {data, bytes, Dtype::kU8})) return;
  control_.queue().send(peer, slot_.channel, data, bytes);
}

void Round::begin_receiving() {
  is_first_ = agreement_.is_under_way();
  agreement_.finish();
}

void Round::receive(int peer, std::byte* data, size_t bytes) {
  if (is_first_ && agreement_.take_enclosed(peer, {data, bytes, Dtype::kU8})) return;
  control_.queue().receive(peer, slot_.channel, data, bytes);
}

// Returns where a rank's part lies in a slot, or in a staging buffer.
size_t Round::offset_of(int rank, ConstBuffer part) const {
  return part.bytes() > slot_.part_bytes ? 0 : rank * slot_.part_bytes;
}

}  // namespace shardwise::multinode
