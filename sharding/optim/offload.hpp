// The update on the host, for an optimizer whose state is there.
//
// The calling thread runs the host's kernel on one bucket while the next one's gradients come down
// and the last one's weights go up.
#pragma once

#include "sharding/grads/shards.hpp"
#include "sharding/weights/weights.hpp"

namespace shardwise {

class Offload {
 public:
  Offload(const EngineContext& context, const GradShards& sums, Weights& weights);

  Kernels& kernels() const { return *kernels_; }
  // The host's copy of a reduced gradient.
  Buffer gradient(size_t bucket) const;

  // Starts those copies, on the engine's stream, after the work now on `stream`.
  void fetch(Stream stream);
  // Runs `update` once its gradient is here, and queues the publication of the new weights.
  void update(size_t bucket, Update update, Buffer master, Stream stream);

  void count_memory(MemoryUse& use) const { use.offloaded += gradients_.bytes() + casts_.bytes(); }

 private:
  EngineContext s_;
  const GradShards& sums_;
  Weights& weights_;
  std::shared_ptr<Kernels> kernels_;
  // Empty if the sums are on the host already.
  Arena gradients_;
  Arena casts_;
  std::vector<std::unique_ptr<Event>> arrived_;
};

}  // namespace shardwise
