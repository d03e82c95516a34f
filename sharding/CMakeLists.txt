shardwise_sources(TOGETHER
  agreement.cpp common_weights.cpp config.cpp layout.cpp plan.cpp pool.cpp profiler.cpp
  state_store.cpp state_table.cpp traffic.cpp transient_memory.cpp
  engine/bucket_schedule.cpp engine/call_guard.cpp engine/call_order.cpp
  engine/caller_writes.cpp engine/engine.cpp
  engine/graph_capture.cpp engine/pass_calls.cpp engine/state_calls.cpp engine/step_calls.cpp
  engine/read_calls.cpp engine/reduction_order.cpp engine/reduction_queue.cpp
  engine/unit_reductions.cpp engine/unit_schedule.cpp
  grads/buffers.cpp grads/idle_pages.cpp grads/idle_sums.cpp grads/local_sums.cpp grads/norm.cpp
  grads/reducer.cpp grads/shards.cpp
  grads/tracker.cpp io/full_weights.cpp io/host_copies.cpp io/tensor_io.cpp optim/offload.cpp
  optim/skip_monitor.cpp optim/state.cpp optim/updater.cpp weights/gatherer.cpp
  weights/weights.cpp weights/write_monitor.cpp)
