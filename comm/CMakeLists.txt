shardwise_sources(
  call_group.cpp call_progress.cpp communicator.cpp exchange.cpp exit_hook.cpp gpu_transport.cpp
  results.cpp split.cpp uneven.cpp watchdog.cpp messages/conversation.cpp messages/messenger.cpp
  multinode/agreement.cpp multinode/collectives.cpp multinode/control_plane.cpp
  multinode/message_queue.cpp multinode/multinode_transport.cpp multinode/round.cpp
  multinode/rounds.cpp multinode/socket_wire.cpp multinode/stragglers.cpp multinode/wire_link.cpp
  reads/deadlock_watch.cpp reads/host_gathers.cpp reads/peer_memory.cpp reads/server.cpp
  shm/collectives.cpp shm/group.cpp shm/local_socket.cpp shm/rendezvous.cpp shm/segment.cpp
  shm/shm_link.cpp shm/shm_transport.cpp
  CUDA nccl/encoded_sums.cpp nccl/levels.cpp nccl/library.cpp nccl/nccl_transport.cpp
  nccl/nonblocking_comm.cpp nccl/reduce_format.cu p2p/heap.cpp p2p/kernels.cu p2p/p2p_transport.cpp)

# Compiled apart from its callers, so that the tests can wrap its barrier at link time.
set_source_files_properties(shm/group.cpp TARGET_DIRECTORY shardwise_objects
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

foreach(family IN LISTS SHARDWISE_MPI_FAMILIES)
  shardwise_module(${family} mpi/mpi_wire.cpp)
  target_link_libraries(shardwise_${family} PRIVATE mpi::${family})
endforeach()

if(ucx_FOUND)
  shardwise_module(ucx ucx/settings.cpp ucx/ucx_wire.cpp ucx/worker.cpp)
  target_link_libraries(shardwise_ucx PRIVATE third_party::ucx Threads::Threads)
endif()
