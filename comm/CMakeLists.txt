shardwise_sources(
  communicator.cpp membership.cpp results.cpp
  shm/collectives.cpp shm/group.cpp shm/local_socket.cpp shm/rendezvous.cpp shm/segment.cpp
  shm/send_recv.cpp shm/shm_transport.cpp
  CUDA nccl/nccl_transport.cpp nccl/session.cpp)
