// Describes sends and receives, independently of any transport.
#pragma once

#include <string>
#include <vector>

#include "core/buffer.hpp"

namespace shardwise {

// One rank's end of a message.
struct Transfer {
  static Transfer send(ConstBuffer buffer, int to) {
    return {true, to, {const_cast<void*>(buffer.data), buffer.count, buffer.dtype}};
  }
  static Transfer receive(Buffer buffer, int from) { return {false, from, buffer}; }

  std::string describe() const {
    return cat(is_send ? "a send to" : "a receive from", " rank ", peer);
  }

  bool is_send;
  int peer;
  Buffer buffer;
};

// Sends and receives that make progress together. Those between two ranks match in order.
struct Exchange {
  std::vector<Transfer> transfers;
  // If it is not empty, this is a collective of that name. All ranks must then be in it, and its
  // messages match no others.
  std::string label = {};
  // If set, the ends of each message are only compared, and no data moves.
  bool is_dry = false;

  std::string describe() const {
    return label.empty() ? joined(transfers, " and ", [](auto& each) { return each.describe(); })
                         : label;
  }
};

// Explains that a send and its receive differ. `context` is empty, or starts with a space.
inline std::string describe_mismatch(int from, ConstBuffer sent, int to, ConstBuffer expected,
                                     const std::string& context) {
  return cat("rank ", from, " sent ", sent.count, " x ", name_of(sent.dtype), context,
             ", but rank ", to, " expected ", expected.count, " x ", name_of(expected.dtype),
             ". A send and its receive must agree.");
}

struct LocalCopy {
  ConstBuffer from;
  Buffer to;
};

// Pairs the sends of `rank` to itself with its receives from itself. Throws if they do not match.
std::vector<LocalCopy> match_own_transfers(const Exchange& exchange, int rank);
// Throws if a buffer that is received into overlaps another. In a collective, a rank's own part may
// be in place.
void check_no_overlap(const Exchange& exchange, int rank);

}  // namespace shardwise
