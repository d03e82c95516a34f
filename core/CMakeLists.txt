shardwise_sources(
  device.cpp environment.cpp log.cpp module.cpp
  host/at_exit.cpp host/cores.cpp host/fork.cpp host/host_device.cpp host/host_stream.cpp
  host/pages.cpp host/private_view.cpp host/thread_pool.cpp
  CUDA cuda/cuda_device.cpp cuda/upload.cu)
