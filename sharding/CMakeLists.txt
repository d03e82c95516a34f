shardwise_sources(
  agreement.cpp call_order.cpp config.cpp engine.cpp engine_graphs.cpp engine_passes.cpp
  engine_state.cpp engine_step.cpp gatherer.cpp gradient_buffers.cpp gradient_sums.cpp layout.cpp ledger.cpp
  local_state.cpp local_sums.cpp offload.cpp optimizer_state.cpp passing_memory.cpp plan.cpp pool.cpp profiler.cpp
  reducer.cpp scope.cpp skip_watch.cpp tally.cpp tensors.cpp updater.cpp weights.cpp)
