shardwise_sources(
  agreement.cpp call_order.cpp config.cpp engine.cpp engine_graphs.cpp engine_passes.cpp
  engine_state.cpp engine_step.cpp layout.cpp plan.cpp pool.cpp profiler.cpp transient_memory.cpp
  grads/buffers.cpp grads/local_sums.cpp grads/norm.cpp grads/reducer.cpp grads/shards.cpp
  grads/tracker.cpp io/full_weights.cpp io/local_state.cpp io/tensor_io.cpp optim/offload.cpp
  optim/skip_monitor.cpp optim/state.cpp optim/updater.cpp weights/gatherer.cpp
  weights/weights.cpp)
