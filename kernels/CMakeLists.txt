shardwise_sources(
  buckets.cpp kernels.cpp optimizer.cpp tensor_list.cpp tensor_table.cpp
  host/combine.cpp host/host_kernels.cpp host/norm.cpp host/sum.cpp host/update.cpp
  CUDA cuda/combine.cu cuda/cuda_kernels.cpp cuda/norm.cu cuda/sum.cu cuda/update.cu)
