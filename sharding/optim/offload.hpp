// The update on the host, for an optimizer whose state is there.
//
// The calling thread runs the host's kernel on one bucket while the next one's gradients come down
// and the last one's weights go up.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class Offload {
 public:
  explicit Offload(EngineContext& context);

  Kernels& kernels() const { return *kernels_; }

  // Starts to copy the reduced gradients to the host, after the work now on `stream`.
  void fetch(Stream stream);
  // Runs `update` once its gradient is here, and queues the copy of the new weights to `shard`.
  void update(size_t bucket, Update update, Buffer master, Buffer shard, Stream stream);

 private:
  EngineContext& ctx_;
  std::shared_ptr<Kernels> kernels_;
  // For each bucket: follows the copy of its gradient.
  std::vector<std::unique_ptr<Event>> arrived_;
};

}  // namespace shardwise
