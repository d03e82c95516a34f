// The kernel that writes its own arguments to device memory.
#include "core/cuda/upload.hpp"

#include <algorithm>

#include "core/cuda/launch.cuh"

namespace shardwise::cuda {
namespace {

struct UploadArgs {
  std::byte* to;
  size_t bytes;
  std::byte values[2048];
};

SW_KERNEL(upload_kernel, UploadArgs) {
  for (size_t i = threadIdx.x; i < args.bytes; i += kThreads) args.to[i] = args.values[i];
}

}  // namespace

void upload(void* to, std::span<const std::byte> values, Stream stream) {
  UploadArgs chunk{};
  for (size_t sent = 0; sent < values.size(); sent += chunk.bytes) {
    chunk.to = static_cast<std::byte*>(to) + sent;
    chunk.bytes = std::min(sizeof chunk.values, values.size() - sent);
    std::copy_n(values.data() + sent, chunk.bytes, chunk.values);
    launch<upload_kernel>(1, stream, chunk);
  }
}

}  // namespace shardwise::cuda
