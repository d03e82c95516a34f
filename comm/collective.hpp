// Describes a collective, independently of any transport. Argument checks and the transports'
// algorithms are derived from these descriptions.
#pragma once

#include <string>

#include "core/buffer.hpp"

namespace shardwise {

enum class Kind : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier
};

// The data flow of a kind of collective.
struct Pattern {
  const char* name;
  bool reduces = false;
  // Whether the buffer has a slice of `count` elements for each rank, rather than one in all.
  bool sliced_send = false, sliced_recv = false;
  // Whether only the root sends, or only the root receives.
  bool root_sends = false, root_receives = false;
};

inline const Pattern& pattern_of(Kind kind) {
  static constexpr std::array<Pattern, 9> kPatterns = {{
      {.name = "all_reduce", .reduces = true},
      {.name = "reduce_scatter", .reduces = true, .sliced_send = true},
      {.name = "all_gather", .sliced_recv = true},
      {.name = "broadcast", .root_sends = true},
      {.name = "reduce", .reduces = true, .root_receives = true},
      {.name = "gather", .sliced_recv = true, .root_receives = true},
      {.name = "scatter", .sliced_send = true, .root_sends = true},
      {.name = "all_to_all", .sliced_send = true, .sliced_recv = true},
      {.name = "barrier"},
  }};
  return kPatterns[static_cast<size_t>(kind)];
}

// The arguments of a collective that must be equal on all ranks. `count` is the elements of one
// slice.
struct Signature {
  Kind kind = Kind::kBarrier;
  Dtype dtype = Dtype::kU8;
  Op op = Op::kSum;
  int32_t root = 0;
  size_t count = 0;
  // What a sum of floats is multiplied by, before it is rounded.
  double scale = 1;

  bool operator==(const Signature&) const = default;

  const Pattern& pattern() const { return pattern_of(kind); }
  size_t bytes() const { return count * size_of(dtype); }
  bool sends(int rank) const { return !pattern().root_sends || rank == root; }
  bool receives(int rank) const { return !pattern().root_receives || rank == root; }

  std::string describe_op() const {
    return cat(name_of(op), scale != 1 ? cat(" times ", scale) : "");
  }
  std::string describe() const {
    const Pattern& p = pattern();
    if (kind == Kind::kBarrier) return p.name;
    return cat(p.name, "(", count, " x ", name_of(dtype), p.reduces ? cat(", ", describe_op()) : "",
               p.root_sends || p.root_receives ? cat(", root ", root) : "", ")");
  }
};

// One rank's call of a collective.
struct Collective : Signature {
  const void* send = nullptr;
  void* recv = nullptr;
  // The purpose of a call that the library makes for itself, or empty for a user's call. Ranks must
  // agree on it too, and errors show it in place of the signature.
  std::string label = {};

  std::string name() const { return label.empty() ? describe() : label; }

  // Elements `first` to `first + length` of what `rank` sends to `peer`, and of what it receives
  // from it. Empty if nothing goes that way.
  Buffer outgoing(int rank, int peer, size_t first, size_t length) const {
    if (!sends(rank) || !receives(peer)) return {};
    return {element(send, (pattern().sliced_send ? peer * count : 0) + first, dtype), length,
            dtype};
  }
  Buffer incoming(int rank, int peer, size_t first, size_t length) const {
    if (!sends(peer) || !receives(rank)) return {};
    return {element(recv, (pattern().sliced_recv ? peer * count : 0) + first, dtype), length,
            dtype};
  }
};

inline Collective barrier(std::string label = {}) {
  return {{}, nullptr, nullptr, std::move(label)};
}

inline Collective all_gather(ConstBuffer own, void* whole, std::string label) {
  return {{Kind::kAllGather, own.dtype, Op::kSum, 0, own.count}, own.data, whole, std::move(label)};
}

// An all-gather into `whole`, whose input is this rank's slice of `whole`.
inline Collective all_gather_in_place(Buffer whole, int rank, int size, std::string label = {}) {
  const size_t count = whole.count / size;
  return {{Kind::kAllGather, whole.dtype, Op::kSum, 0, count},
          whole.slice(rank * count, count).data,
          whole.data,
          std::move(label)};
}

inline Collective broadcast_in_place(Buffer buffer, int root, std::string label = {}) {
  return {{Kind::kBroadcast, buffer.dtype, Op::kSum, root, buffer.count},
          buffer.data,
          buffer.data,
          std::move(label)};
}

}  // namespace shardwise
