#include "core/cuda/upload.hpp"

#include <algorithm>

#include "core/cuda/launch.cuh"

namespace shardwise::cuda {
namespace {

struct Parcel {
  std::byte* to;
  size_t bytes;
  std::byte values[2048];
};

SW_KERNEL(deliver, Parcel) {
  for (size_t i = threadIdx.x; i < args.bytes; i += kThreads) args.to[i] = args.values[i];
}

}  // namespace

void upload(void* to, std::span<const std::byte> values, Stream stream) {
  Parcel parcel{};
  for (size_t sent = 0; sent < values.size(); sent += parcel.bytes) {
    parcel.to = static_cast<std::byte*>(to) + sent;
    parcel.bytes = std::min(sizeof parcel.values, values.size() - sent);
    std::copy_n(values.data() + sent, parcel.bytes, parcel.values);
    launch<deliver>(1, stream, parcel);
  }
}

}  // namespace shardwise::cuda
