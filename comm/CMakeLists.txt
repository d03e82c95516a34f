shardwise_sources(
  communicator.cpp farewell.cpp gpu_transport.cpp results.cpp split.cpp watchdog.cpp
  cluster/cluster_transport.cpp cluster/collectives.cpp cluster/control.cpp cluster/courier.cpp
  cluster/inquiry.cpp cluster/send_recv.cpp cluster/site.cpp cluster/socket_wire.cpp
  launch/descendants.cpp launch/fleet.cpp launch/join.cpp launch/keeper.cpp launch/launcher.cpp
  launch/master_rendezvous.cpp launch/rendezvous.cpp launch/report.cpp launch/spawn.cpp
  launch/store_rendezvous.cpp launch/torchrun_store.cpp launch/wire_rendezvous.cpp
  net/address.cpp net/frame.cpp net/handshake.cpp net/network.cpp net/route.cpp net/token.cpp
  rpc/crew.cpp rpc/meetings.cpp rpc/worker.cpp
  shm/collectives.cpp shm/group.cpp shm/local_socket.cpp shm/rendezvous.cpp shm/segment.cpp
  shm/send_recv.cpp shm/shm_transport.cpp
  CUDA nccl/carrier.cu nccl/library.cpp nccl/nccl_transport.cpp nccl/session.cpp
  p2p/heap.cpp p2p/kernels.cu p2p/p2p_transport.cpp)

foreach(family IN LISTS SHARDWISE_MPI_FAMILIES)
  shardwise_module(${family} mpi/mpi_wire.cpp)
  target_link_libraries(shardwise_${family} PRIVATE mpi::${family})
endforeach()
