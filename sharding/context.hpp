// What all the parts of one engine share.
#pragma once

#include "sharding/plan.hpp"
#include "sharding/profiler.hpp"
#include "sharding/state_store.hpp"
#include "sharding/traffic.hpp"
#include "sharding/transient_memory.hpp"

namespace shardwise {

struct EngineContext {
  // Collective and blocking. `stream` is that of sw_engine_create.
  EngineContext(Communicator& comm, Config agreed, Stream stream)
      : config(std::move(agreed)),
        layout(config, comm.size()),
        mesh(comm, layout.shard_count(), !config.keeps_weights(), config.compress),
        peers(mesh.shards()),
        profiler(mesh),
        transient(mesh, config.allocator.get(), stream),
        state(config, layout, mesh, peers),
        gathers_need_agreement(!config.keeps_weights() && !state.can_read_weights_alone()) {}

  const Config config;
  const Layout layout;
  const Mesh mesh;
  reads::PeerMemory peers;
  Profiler profiler;
  TransientMemory transient;
  StateStore state;
  // Whether stage 3's gathers are NCCL's all-gathers, since the GPUs cannot map each other's
  // memory.
  const bool gathers_need_agreement;

  Device& device() const { return mesh.device(); }
  Kernels& kernels() const { return mesh.kernels(); }
  Traffic traffic() const { return {config, layout, device().kind(), mesh.all().is_p2p()}; }
  size_t bucket_count() const { return layout.buckets().size(); }

  // The stream of stage 3's gathers. It follows the latest change of the state at every stage.
  Stream gather_stream() const {
    return config.keeps_weights() || gathers_need_agreement ? mesh.stream() : mesh.read_stream();
  }
  void gather_after(Stream caller) const { mesh.relay(caller, gather_stream()); }

  // The part of a parameter that lies in this rank's shard.
  Fragment fragment(size_t param) const {
    return layout.fragment(param, mesh.shards().rank(), mesh.shards().size());
  }
  // With the option `poison`, fills memory that nothing may read any more with NaNs. All ones is a
  // NaN of every type.
  void poison(void* data, size_t bytes, Stream stream) const {
    if (config.poison) device().fill(data, 0xFF, bytes, stream);
  }
};

}  // namespace shardwise
