// One description for every collective, from which checks and algorithms are derived.
#pragma once

#include <optional>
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

struct Pattern {
  const char* name;
  bool reduces;
  // The buffer has a slice of `count` elements for each rank.
  bool sliced_send, sliced_recv;
  // Only the root uses the buffer.
  bool root_sends, root_receives;
};

inline const Pattern& pattern_of(Kind kind) {
  static constexpr std::array<Pattern, 9> kPatterns = {{
      {"all_reduce", true, false, false, false, false},
      {"reduce_scatter", true, true, false, false, false},
      {"all_gather", false, false, true, false, false},
      {"broadcast", false, false, false, true, false},
      {"reduce", true, false, false, false, true},
      {"gather", false, false, true, false, true},
      {"scatter", false, true, false, true, false},
      {"all_to_all", false, true, true, false, false},
      {"barrier", false, false, false, false, false},
  }};
  return kPatterns[static_cast<size_t>(kind)];
}

// What all ranks must agree on.
struct Signature {
  Kind kind = Kind::kBarrier;
  Dtype dtype = Dtype::kU8;
  Op op = Op::kSum;
  int32_t root = 0;
  size_t count = 0;

  bool operator==(const Signature&) const = default;

  const Pattern& pattern() const { return pattern_of(kind); }
  size_t bytes() const { return count * size_of(dtype); }
  bool sends(int rank) const { return !pattern().root_sends || rank == root; }
  bool receives(int rank) const { return !pattern().root_receives || rank == root; }

  std::string describe() const {
    const Pattern& p = pattern();
    if (kind == Kind::kBarrier) return p.name;
    return cat(p.name, "(", count, " x ", name_of(dtype), p.reduces ? cat(", ", name_of(op)) : "",
               p.root_sends || p.root_receives ? cat(", root ", root) : "", ")");
  }
};

struct Collective : Signature {
  const void* send = nullptr;
  void* recv = nullptr;
  // Says what a call of the library's own is for. Ranks must agree on it too, and errors show it in
  // place of the signature.
  std::string label = {};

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

// Of the slices of `whole`, this rank's is the input.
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

// A send and a receive, either of which may be absent.
struct Exchange {
  static constexpr int kNobody = -1;

  ConstBuffer send;
  int to = kNobody;
  Buffer recv;
  int from = kNobody;
  // If set, the two ends are only compared, and no data moves.
  bool is_dry = false;

  std::string describe() const {
    const auto leg = [](const char* what, int peer) {
      return peer == kNobody ? "" : cat(what, " rank ", peer);
    };
    return cat(leg("a send to", to), to != kNobody && from != kNobody ? " and " : "",
               leg("a receive from", from));
  }

  // What is wrong, if anything, with `sent` arriving for this receive of `rank`.
  std::optional<std::string> compare(ConstBuffer sent, int rank) const {
    if (sent.count == recv.count && sent.dtype == recv.dtype) return std::nullopt;
    return cat("rank ", from, " sent ", sent.count, " x ", name_of(sent.dtype), ", but rank ", rank,
               " expected ", recv.count, " x ", name_of(recv.dtype),
               ". A send and its receive must agree.");
  }
};

}  // namespace shardwise
