#include <nvtx3/nvToolsExt.h>

#include <cstring>
#include <thread>

#include "core/cuda/runtime.hpp"
#include "core/cuda/upload.hpp"
#include "core/deadline.hpp"

namespace shardwise {
namespace cuda {
namespace {

class CudaEvent final : public Event {
 public:
  CudaEvent(int index, Timing timing) : index_(index) {
    const OnDevice scope(index_);
    const unsigned flags = timing == Timing::kOn ? cudaEventDefault : cudaEventDisableTiming;
    check(cudaEventCreateWithFlags(&event_, flags), "create an event");
  }
  ~CudaEvent() override { cudaEventDestroy(event_); }

  void record(Stream stream) override {
    const OnDevice scope(index_);
    check(cudaEventRecord(event_, native(stream)), "record an event");
  }

  void hold(Stream stream) override {
    const OnDevice scope(index_);
    check(cudaStreamWaitEvent(native(stream), event_, 0), "make a stream wait");
  }

  // CUDA has no wait with a time limit.
  bool wait(double seconds) override {
    const Deadline deadline(seconds);
    const Deadline eager(1e-3);
    cudaError_t state = cudaEventQuery(event_);
    for (; state == cudaErrorNotReady; state = cudaEventQuery(event_)) {
      if (deadline.passed()) return false;
      if (eager.passed()) std::this_thread::sleep_for(std::chrono::microseconds(50));
      std::this_thread::yield();
    }
    check(state, "finish the work on a stream");
    return true;
  }

  double seconds_since(Event& earlier) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<CudaEvent&>(earlier).event_, event_),
          "read the time of an event");
    return milliseconds / 1e3;
  }

 private:
  int index_;
  cudaEvent_t event_ = nullptr;
};

// High priority, so that communication is not starved by the kernels that it overlaps.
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
  explicit CudaDevice(int index) : index_(index), setup_stream_(create_stream(index)) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  int index() const override { return index_; }

  Memory allocate(size_t bytes) override {
    const OnDevice scope(index_);
    void* data = nullptr;
    cuda::check(cudaMalloc(&data, std::max<size_t>(bytes, 1)),
                cat("allocate ", bytes, " bytes on ", name()));
    Owner owner(data, [index = index_](void* memory) {
      const OnDevice free_scope(index);
      cudaFree(memory);
    });
    zero(data, bytes, {setup_stream_.get()});
    finish_setup();
    return {std::move(owner), bytes};
  }

  Memory allocate_pinned(size_t bytes) override {
    const OnDevice scope(index_);
    void* data = nullptr;
    cuda::check(cudaHostAlloc(&data, std::max<size_t>(bytes, 1), cudaHostAllocPortable),
                cat("pin ", bytes, " bytes of host memory"));
    return {Owner(std::memset(data, 0, bytes), cudaFreeHost), bytes};
  }

  void copy_now(void* to, const void* from, size_t bytes) override {
    copy(to, from, bytes, {setup_stream_.get()});
    finish_setup();
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    if (bytes == 0 || to == from) return;
    const OnDevice scope(index_);
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copy memory");
  }

  void fill(void* data, uint8_t byte, size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const OnDevice scope(index_);
    cuda::check(cudaMemsetAsync(data, byte, bytes, native(stream)), "fill memory");
  }

  void upload(void* to, std::span<const std::byte> values, Stream stream) override {
    const OnDevice scope(index_);
    cuda::upload(to, values, stream);
  }

  // cudaFree waits for the device.
  void keep(const std::shared_ptr<const void>& /*owner*/, Stream /*stream*/) override {}

  Owner make_stream() override { return create_stream(index_); }
  std::unique_ptr<Event> make_event(Timing timing) override {
    return std::make_unique<CudaEvent>(index_, timing);
  }

  uint64_t begin_range(const std::string& name) override { return nvtxRangeStartA(name.c_str()); }
  void end_range(uint64_t range) override { nvtxRangeEnd(range); }

  // CUDA has no safe way to tell a stream from any other pointer.
  void check(Stream /*stream*/) const override {}

 private:
  bool can_access(const void* data) const override {
    cudaPointerAttributes attributes{};
    cuda::check(cudaPointerGetAttributes(&attributes, data), "look up a pointer");
    if (attributes.type == cudaMemoryTypeDevice) return attributes.device == index_;
    return attributes.type != cudaMemoryTypeUnregistered;
  }

  void finish_setup() {
    cuda::check(cudaStreamSynchronize(native({setup_stream_.get()})), "finish a copy");
  }

  int index_;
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
         ". Start at most one rank for each GPU.");
  }
  return choice.local_rank;
}

}  // namespace
}  // namespace cuda

void shardwise_open_gpu(const DeviceChoice& choice, std::shared_ptr<Device>& device) {
  device = std::make_shared<cuda::CudaDevice>(cuda::choose_gpu(choice));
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
