// The engine's calls that look at its state and need no other rank. Each method checks its
// arguments and its turn, and then does what the sw_engine function of the same name says.
//
// A shard changes only between two collectives of all ranks, which act as fences. So once a rank
// has waited for its own part of the last one, it may read any shard until it joins the next.
#pragma once

#include "sharding/engine/call_guard.hpp"
#include "sharding/engine/caller_writes.hpp"
#include "sharding/io/tensor_io.hpp"

namespace shardwise {

class ReadCalls {
 public:
  ReadCalls(EngineContext& context, CallGuard& guard, Reducer& reducer, TensorIo& tensors,
            CallerWrites& writes)
      : ctx_(context), guard_(guard), reducer_(reducer), tensors_(tensors), writes_(writes) {}

  ShardView shard(size_t param, const std::string& name);
  void read(size_t param, const std::string& name, Buffer values, Stream stream);
  void grad_norms(double* norms, Stream stream);

 private:
  // The name in the state table of the tensor "grad/sum".
  const char* sums_of(size_t param) const;
  void read_gradient(size_t param, const std::string& name, Buffer values, Stream stream);
  void check_values(size_t param, const std::string& name, size_t bytes, Buffer values) const;

  EngineContext& ctx_;
  CallGuard& guard_;
  Reducer& reducer_;
  TensorIo& tensors_;
  CallerWrites& writes_;
};

}  // namespace shardwise
