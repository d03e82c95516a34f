// Gives back the pages of the reduced gradients, once every rank has said that it is done with
// them.
//
// Until then any rank may read any shard, and saying so must not wait for the others. So each rank
// leaves a note in shared memory, and the last one to do that gives back the pages of all. Its
// stream does so before its next reduction, without which no rank writes a sum.
#pragma once

#include "sharding/grads/idle_pages.hpp"

namespace shardwise {

class IdleSums {
 public:
  // `sums` is this rank's allocation. Collective and blocking.
  IdleSums(EngineContext& context, IdlePages& pages, Buffer sums);

  // The bytes that can be given back. That needs all ranks on one host, each with its own shard.
  size_t bytes() const { return sums_.count; }
  // Every rank calls this whenever the sums change.
  void note_new_sums() { ++version_; }
  // This rank is done with the sums, after the work now on the engine's stream.
  void note_done();

 private:
  EngineContext& ctx_;
  IdlePages& pages_;
  Buffer sums_;
  // Twice the version that a rank is done with, plus 1 if it wants its pages given back.
  Memory note_;
  uint64_t version_ = 1;
};

}  // namespace shardwise
