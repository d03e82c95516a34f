shardwise_sources(
  communicator.cpp exit_hook.cpp gpu_transport.cpp results.cpp split.cpp watchdog.cpp
  multinode/collectives.cpp multinode/control.cpp multinode/inquiry.cpp
  multinode/message_queue.cpp multinode/multinode_transport.cpp multinode/send_recv.cpp
  multinode/socket_wire.cpp multinode/topology.cpp
  shm/collectives.cpp shm/group.cpp shm/local_socket.cpp shm/rendezvous.cpp shm/segment.cpp
  shm/send_recv.cpp shm/shm_transport.cpp
  CUDA nccl/carrier.cu nccl/library.cpp nccl/nccl_transport.cpp nccl/session.cpp
  p2p/heap.cpp p2p/kernels.cu p2p/p2p_transport.cpp)

foreach(family IN LISTS SHARDWISE_MPI_FAMILIES)
  shardwise_module(${family} mpi/mpi_wire.cpp)
  target_link_libraries(shardwise_${family} PRIVATE mpi::${family})
endforeach()
