// The CUDA module's entry point for its kernels.
#include "kernels/cuda/cuda_kernels.hpp"

namespace shardwise {

void shardwise_make_gpu_kernels(const std::shared_ptr<Device>& device,
                                std::shared_ptr<Kernels>& kernels) {
  kernels = std::make_shared<cuda::CudaKernels>(device);
}

}  // namespace shardwise
