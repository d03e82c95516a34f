// The algorithms of the shared-memory collectives. Their costs are given for W ranks, n bytes in
// `count` elements, and a mailbox of M bytes. A round is one barrier.
#include "comm/shm/collectives.hpp"

#include <cstring>

#include "comm/shm/remote_memory.hpp"

namespace shardwise::shm {
namespace {

// The smallest call that reads in place. Below it, staging is quicker than a second round.
constexpr size_t kDirectBytes = size_t{4} << 10;
// The smallest staged all-reduce that takes two rounds. Below it, reading everything from every
// rank is quicker.
constexpr size_t two_round_bytes(int ranks) { return size_t{ranks > 2 ? 8U : 64U} << 10; }
// The smallest call that reads remotely. Below it, two copies are quicker than a system call.
constexpr size_t kRemoteBytes = size_t{128} << 10;
constexpr size_t kLine = 64;

// Adds an offset to a pointer, unless it is null, as a buffer that the call does not use may be.
std::byte* at(const void* data, size_t offset) {
  return element(data, data != nullptr ? offset : 0, Dtype::kU8);
}

// The part of `total` bytes that one rank reduces, in whole cache lines.
struct RankRange {
  RankRange(size_t total, int rank, int size) {
    const size_t each = round_up(divide_up(total, size), kLine);
    offset = std::min(rank * each, total);
    bytes = std::min(each, total - offset);
  }

  size_t offset;
  size_t bytes;
};

bool reduces_whole(const Collective& call) {
  return call.kind == Kind::kAllReduce || call.kind == Kind::kReduce;
}

}  // namespace

void Collectives::run(const Collective& call) {
  group_.begin(call);
  output_ = host::Output::kToCache;
  if (call.bytes() < kDirectBytes) return staged(call);

  const size_t result_bytes = call.bytes() * (call.pattern().sliced_recv ? size_ : 1);
  const bool in_place = call.pattern().reduces && call.send == call.recv;
  if (!in_place) output_ = host::output_for(result_bytes * size_);  // The ranks share the cache.

  if (!group_.heap().empty() && find_shared_buffers(call)) {
    if (reduces_whole(call)) return direct_reduce(call);
    return direct(call);
  }
  if (call.kind == Kind::kAllReduce && call.bytes() >= two_round_bytes(size_)) {
    return staged_all_reduce(call);
  }
  if (may_read_remotely(call) && remote(call)) return;
  staged(call);
}

// Ends a call in which the ranks use each other's buffers. It then checks for a failure: a peer
// that has given up waiting has returned to its caller, so what was read from it may be anything.
void Collectives::release_buffers() {
  group_.barrier();
  group_.check_in_call();
}

// Whether to try the remote path. These calls overwrite only what the staged path would write
// again, so a refusal midway does no harm.
bool Collectives::may_read_remotely(const Collective& call) const {
  return call.bytes() >= kRemoteBytes && !was_refused_ && !call.pattern().reduces &&
         call.kind != Kind::kAllToAll;
}

// Each rank has the kernel copy what it needs from the peers' ordinary memory: two rounds, and one
// copy of each byte. Returns false, on every rank, if the system refused any of them.
bool Collectives::remote(const Collective& call) {
  std::memcpy(group_.outgoing(sizeof call.send), &call.send, sizeof call.send);
  group_.barrier();
  // The kernel writes through the cache, so our own part gains nothing by avoiding it sooner.
  output_ = host::output_for(call.bytes());
  bool is_done = true;
  for (int step = 0; step < size_ && is_done && call.receives(rank_); ++step) {
    const int peer = (rank_ + step) % size_;
    if (!call.sends(peer)) continue;
    const void* theirs = nullptr;
    std::memcpy(&theirs, group_.incoming(peer, sizeof theirs), sizeof theirs);
    const void* from = at(theirs, call.pattern().sliced_send ? rank_ * call.bytes() : 0);
    void* to = at(call.recv, call.pattern().sliced_recv ? peer * call.bytes() : 0);
    if (peer == rank_) {
      copy(to, from, call.bytes());
    } else {
      is_done = read_remote(group_.slot(rank_).process, group_.slot(peer).process, from, to,
                            call.bytes());
    }
  }
  *group_.outgoing(1) = std::byte{is_done};
  release_buffers();
  for (int peer = 0; peer < size_; ++peer) {
    was_refused_ |= *group_.incoming(peer, 1) == std::byte{0};
  }
  return !was_refused_;
}

// Each rank copies what the others need into its mailbox, and takes what it needs from theirs.
// One round for each M bytes sent; each byte is copied in once and read once by each receiver.
void Collectives::staged(const Collective& call) {
  const bool sliced = call.pattern().sliced_send;
  const size_t sections = sliced ? size_ - 1 : 1;
  const size_t chunk = sections == 1 ? kMailboxBytes : kMailboxBytes / sections / kLine * kLine;
  // If each peer gets other data, the mailbox has a section for each, and none for its owner.
  const auto section = [&](int owner, int reader) {
    return sliced ? reader - (reader > owner) : 0;
  };
  size_t offset = 0;
  do {
    const size_t bytes = std::min(chunk, call.bytes() - offset);
    const auto input_for = [&](int reader) {
      return at(call.send, (sliced ? reader * call.bytes() : 0) + offset);
    };
    if (bytes > 0 && call.sends(rank_) && !(call.pattern().root_receives && rank_ == call.root)) {
      std::byte* box = group_.outgoing(sections * bytes);
      for (size_t i = 0; i < sections; ++i) {
        const int reader = static_cast<int>(i) + (static_cast<int>(i) >= rank_);
        std::memcpy(box + i * bytes, input_for(reader), bytes);
      }
    }
    group_.barrier();
    for (int peer = 0; peer < size_; ++peer) {
      sources_[peer] = peer == rank_
                           ? input_for(rank_)
                           : group_.incoming(peer, sections * bytes) + section(peer, rank_) * bytes;
    }
    write_result(call, offset, bytes);
    offset += bytes;
  } while (offset < call.bytes());
}

// A reduce-scatter, then an all-gather, of each chunk: two rounds for each M bytes, and each rank
// reads 2n bytes from the mailboxes instead of Wn.
void Collectives::staged_all_reduce(const Collective& call) {
  for (size_t offset = 0; offset < call.bytes(); offset += kMailboxBytes) {
    const size_t bytes = std::min(kMailboxBytes, call.bytes() - offset);
    const std::byte* input = at(call.send, offset);
    std::byte* result = at(call.recv, offset);
    const RankRange own(bytes, rank_, size_);
    const size_t own_end = own.offset + own.bytes;

    std::byte* box = group_.outgoing(kMailboxBytes);
    std::memcpy(box, input, own.offset);
    std::memcpy(box + own.offset, input + own_end, bytes - own_end);
    group_.barrier();
    for (int peer = 0; peer < size_; ++peer) {
      const size_t left_out = peer < rank_ ? RankRange(bytes, peer, size_).bytes : 0;
      const std::byte* all = peer == rank_ ? input : group_.incoming(peer, kMailboxBytes);
      sources_[peer] = all + own.offset - left_out;
    }
    const std::array<void*, 2> sums = {group_.outgoing(kMailboxBytes), result + own.offset};
    // The mailbox must stay in the cache, so a result that avoids it is copied from there.
    const bool copies_own = output_ == host::Output::kPastCache;
    host::combine({sources_, std::span(sums).first(copies_own ? 1 : 2), 0, call.dtype, call.op,
                   size_, call.scale},
                  0, own.bytes / size_of(call.dtype), host::Output::kToCache);
    group_.barrier();
    for (int step = copies_own ? 0 : 1; step < size_; ++step) {
      const int peer = (rank_ + step) % size_;
      const RankRange share(bytes, peer, size_);
      copy(result + share.offset, group_.incoming(peer, kMailboxBytes), share.bytes);
    }
  }
}

// One round in which the ranks learn whether all the buffers that peers would touch are
// sw_comm_alloc memory, and where.
bool Collectives::find_shared_buffers(const Collective& call) {
  struct Offsets {
    int64_t send;
    int64_t recv;
  };
  const Heap& heap = group_.heap();
  // In place, an all-to-all would overwrite slices that peers have yet to read.
  const bool readable = call.kind != Kind::kAllToAll || call.send != call.recv;
  const size_t send_bytes = call.bytes() * (call.pattern().sliced_send ? size_ : 1);
  Offsets offsets{readable ? heap.offset_of(call.send, send_bytes) : Heap::kNotShared,
                  heap.offset_of(call.recv, call.bytes())};
  std::memcpy(group_.outgoing(sizeof offsets), &offsets, sizeof offsets);
  group_.barrier();

  for (int peer = 0; peer < size_; ++peer) {
    std::memcpy(&offsets, group_.incoming(peer, sizeof offsets), sizeof offsets);
    const bool written = reduces_whole(call) && call.receives(peer);
    if (call.sends(peer) && offsets.send == Heap::kNotShared) return false;
    if (written && offsets.recv == Heap::kNotShared) return false;
    sources_[peer] = heap.address_of(offsets.send);
    peer_results_[peer] = heap.address_of(offsets.recv);
  }
  return true;
}

// Each rank reads what it needs from the others' own buffers. Two rounds and no staging.
void Collectives::direct(const Collective& call) {
  if (call.pattern().sliced_send) {
    for (const void*& source : sources_) source = at(source, rank_ * call.bytes());
  }
  write_result(call, 0, call.bytes());
  release_buffers();
}

// Each rank reduces its share and writes it into every result. Two rounds; n bytes read and, for an
// all-reduce, n written.
void Collectives::direct_reduce(const Collective& call) {
  const RankRange own(call.bytes(), rank_, size_);
  for (const void*& source : sources_) source = at(source, own.offset);
  for (void*& result : peer_results_) result = at(result, own.offset);
  const std::span<void* const> results = peer_results_;
  combine(call, call.kind == Kind::kReduce ? results.subspan(call.root, 1) : results, own.bytes);
  release_buffers();
}

// Writes `bytes` of this rank's result, from `offset` on, by reducing or copying sources_.
void Collectives::write_result(const Collective& call, size_t offset, size_t bytes) {
  if (bytes == 0 || !call.receives(rank_)) return;
  if (call.pattern().reduces) {
    const std::array<void*, 1> result = {at(call.recv, offset)};
    return combine(call, result, bytes);
  }
  // Our own part first, while it is in the cache; then each rank starts at a different peer.
  for (int step = 0; step < size_; ++step) {
    const int peer = rank_ + step < size_ ? rank_ + step : rank_ + step - size_;
    const size_t slice = call.pattern().sliced_recv ? peer * call.bytes() : 0;
    if (call.sends(peer)) copy(at(call.recv, slice + offset), sources_[peer], bytes);
  }
}

void Collectives::combine(const Collective& call, std::span<void* const> results, size_t bytes) {
  const size_t width = size_of(call.dtype);
  const host::Combination all{sources_, results, bytes / width, call.dtype,
                              call.op,  size_,   call.scale};
  host::for_each_range(*pool_, all.count, width, [&](size_t first, size_t count) {
    host::combine(all, first, count, output_);
  });
}

void Collectives::copy(void* to, const void* from, size_t bytes) {
  host::for_each_range(*pool_, bytes, 1, [&](size_t first, size_t count) {
    host::copy(at(to, first), at(from, first), count, output_);
  });
}

}  // namespace shardwise::shm
