// A GPU as a Device, and the CUDA module's entry points for finding and opening GPUs.
#include <nvtx3/nvToolsExt.h>

#include <bit>
#include <cstring>

#include "core/cuda/cuda_event.hpp"
#include "core/cuda/upload.hpp"

namespace shardwise {
namespace cuda {
namespace {

// Creates a stream of high priority, so that the kernels that communication overlaps do not starve
// it.
Owner create_stream(int index) {
  const OnDevice scope(index);
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "query stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "create a stream");
  return {stream, [](void* handle) { cudaStreamDestroy(native({handle})); }};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : Device(index), setup_stream_(create_stream(index)) {
    const OnDevice scope(index);
    load_kernels();
  }

  std::string identity() const override {
    cudaDeviceProp gpu{};
    cuda::check(cudaGetDeviceProperties(&gpu, index()), "query a GPU");
    return {gpu.uuid.bytes, sizeof gpu.uuid.bytes};
  }

  Memory allocate(size_t bytes) override {
    const OnDevice scope(index());
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, std::max<size_t>(bytes, 1)),
                cat("allocate ", bytes, " bytes on ", name()));
    Owner owner(data, [gpu = index()](void* memory) {
      const OnDevice free_scope(gpu);
      cudaFree(memory);
    });
    zero(data, bytes, {setup_stream_.get()});
    finish_setup();
    return {std::move(owner), bytes};
  }

  Memory allocate_pinned(size_t bytes) override {
    const OnDevice scope(index());
    void* data = nullptr;
    cuda::check(cudaHostAlloc(&data, std::max<size_t>(bytes, 1), cudaHostAllocPortable),
                cat("pin ", bytes, " bytes of host memory"));
    return {Owner(std::memset(data, 0, bytes), cudaFreeHost), bytes};
  }

  Owner pin(void* data, size_t bytes) override {
    const OnDevice scope(index());
    if (cudaHostRegister(data, bytes, cudaHostRegisterPortable) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    return {data, [gpu = index()](void* pinned) {
              const OnDevice unpin_scope(gpu);
              cudaHostUnregister(pinned);
            }};
  }

  void copy_now(void* to, const void* from, size_t bytes) override {
    copy(to, from, bytes, {setup_stream_.get()});
    finish_setup();
  }

  std::optional<SharingHandle> share(void* allocation) override {
    const OnDevice scope(index());
    cudaIpcMemHandle_t handle{};
    if (cudaIpcGetMemHandle(&handle, allocation) == cudaSuccess) {
      return std::bit_cast<SharingHandle>(handle);
    }
    cudaGetLastError();
    return std::nullopt;
  }

  Owner map(const SharingHandle& handle) override {
    const OnDevice scope(index());
    void* data = nullptr;
    if (cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle),
                             cudaIpcMemLazyEnablePeerAccess) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    return {data, [gpu = index()](void* mapped) {
              const OnDevice close_scope(gpu);
              cudaIpcCloseMemHandle(mapped);
            }};
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    if (bytes == 0 || to == from) return;
    const OnDevice scope(index());
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copy memory");
  }

  void fill(void* data, uint8_t byte, size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const OnDevice scope(index());
    cuda::check(cudaMemsetAsync(data, byte, bytes, native(stream)), "fill memory");
  }

  void upload(void* to, std::span<const std::byte> values, Stream stream) override {
    const OnDevice scope(index());
    cuda::upload(to, values, stream);
  }

  // Nothing needs to be kept alive, since cudaFree waits for all work on the GPU.
  void keep(const std::shared_ptr<const void>& /*owner*/, Stream /*stream*/) override {}

  Owner make_stream() override { return create_stream(index()); }
  std::unique_ptr<Event> make_event(EventKind kind) override {
    return std::make_unique<CudaEvent>(index(), kind);
  }
  uint64_t capture_of(Stream stream) const override {
    const OnDevice scope(index());
    return cuda::capture_of(stream);
  }

  uint64_t begin_range(const std::string& name) override { return nvtxRangeStartA(name.c_str()); }
  void end_range(uint64_t range) override { nvtxRangeEnd(range); }

  // CUDA has no safe way to tell a stream from any other pointer.
  void check(Stream /*stream*/) const override {}

 private:
  bool can_access(const void* data) const override {
    const OnDevice scope(index());
    cudaPointerAttributes attributes{};
    cuda::check(cudaPointerGetAttributes(&attributes, data), "look up a pointer");
    if (attributes.type == cudaMemoryTypeDevice) return attributes.device == index();
    return attributes.type != cudaMemoryTypeUnregistered;
  }

  void finish_setup() {
    const OnDevice scope(index());
    cuda::check(cudaStreamSynchronize(native({setup_stream_.get()})), "finish a copy");
  }

  // The stream of `allocate` and `copy_now`, which wait for it.
  Owner setup_stream_;
};

int count_gpus() {
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  fail(Status::kUnavailable, "CUDA finds no GPU: ",
       driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(code));
}

int choose_gpu(const DeviceChoice& choice) {
  const int count = count_gpus();
  if (choice.index >= 0) {
    require(choice.index < count, "there is no GPU ", choice.index, ": CUDA sees ", count);
    return choice.index;
  }
  if (choice.local_rank < 0) {
    int current = 0;
    check(cudaGetDevice(&current), "find the current GPU");
    return current;
  }
  if (count == 1) return 0;  // The launcher may show each rank only its own.
  if (choice.local_rank >= count) {
    fail(Status::kUnavailable, "local rank ", choice.local_rank, " has no GPU: CUDA sees ", count,
         ". Start at most one rank for each GPU, or give each a device_index.");
  }
  return choice.local_rank;
}

}  // namespace
}  // namespace cuda

void shardwise_open_gpu(const DeviceChoice& choice, std::shared_ptr<Device>& device) {
  device = std::make_shared<cuda::CudaDevice>(cuda::choose_gpu(choice));
}

void shardwise_find_unreachable_gpus(std::string& pair) {
  for (int from = 0, count = cuda::count_gpus(); from < count; ++from) {
    for (int to = 0; to < count && pair.empty(); ++to) {
      if (to == from) continue;
      int can_access = 1;
      cuda::check(cudaDeviceCanAccessPeer(&can_access, from, to), "ask about peer access");
      if (can_access == 0) pair = cat("GPU ", from, " has no peer access to GPU ", to);
    }
  }
}

void shardwise_describe_gpus(std::vector<std::string>& lines) {
  for (int index = 0, count = cuda::count_gpus(); index < count; ++index) {
    cudaDeviceProp gpu{};
    cuda::check(cudaGetDeviceProperties(&gpu, index), "query a GPU");
    lines.push_back(cat(gpu.name, ", sm_", gpu.major, gpu.minor, ", ", gpu.multiProcessorCount,
                        " SMs, ", gpu.totalGlobalMem >> 20, " MiB"));
  }
}

}  // namespace shardwise
