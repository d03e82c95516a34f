shardwise_sources(
  buckets.cpp kernels.cpp optimizer.cpp tensor_list.cpp tensor_table.cpp host/host_kernels.cpp
  CUDA cuda/checksum.cu cuda/codec.cu cuda/cuda_kernels.cpp cuda/encoded_update.cu cuda/norm.cu
  cuda/sum.cu cuda/update.cu)
# Highway includes each of these once for each instruction set, so they are compiled apart.
target_sources(shardwise_objects PRIVATE
  host/checksum.cpp host/codec.cpp host/combine.cpp host/encoded_update.cpp host/norm.cpp
  host/sum.cpp host/update.cpp)
