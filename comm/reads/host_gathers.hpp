// Gathers between hosts that do not share memory, for which the ranks need not agree. When they do
// agree, each is an all-gather. gather_matcher.hpp explains how they find out.
#pragma once

#include "comm/reads/peer_memory.hpp"

namespace shardwise::reads {

// All calls come from one thread, and block.
class HostGathers {
 public:
  // `together` has the ranks of `memory`, and is used for nothing else.
  HostGathers(PeerMemory& memory, Communicator& together) : memory_(memory), together_(together) {}

  // Gives the results of these all-gathers, whose inputs are in the PeerMemory. Ranks that pass the
  // same `unit` pass the same calls.
  void gather(uint64_t unit, std::span<const Collective> calls);
  // Every rank calls it equally often.
  void begin_epoch();

 private:
  Verdict ask(uint64_t unit);

  PeerMemory& memory_;
  Communicator& together_;
  GatherPosition position_;
  // How many gathers in a row this rank has been ahead of another.
  uint64_t lead_ = 0;
  // Whether the ranks have asked for different units in this epoch.
  bool has_diverged_ = false;
};

}  // namespace shardwise::reads
