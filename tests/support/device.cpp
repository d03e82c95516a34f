#include "tests/support/device.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <thread>

#ifdef SHARDWISE_TEST_CUDA
#include <cuda_runtime_api.h>
#define CUDA(call) check_cuda(call)
#else
#define CUDA(call) std::abort()
#endif

namespace shardwise::test {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xA5};

#ifdef SHARDWISE_TEST_CUDA
void check_cuda(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}
#endif

std::shared_ptr<std::byte> allocate(sw_device device, size_t bytes) {
  if (device == SW_DEVICE_HOST) {
    const size_t whole = (bytes / kGuardBytes + 1) * kGuardBytes;
    return {static_cast<std::byte*>(std::aligned_alloc(kGuardBytes, whole)), std::free};
  }
  void* memory = nullptr;
  CUDA(cudaMalloc(&memory, bytes));
  return {static_cast<std::byte*>(memory), []([[maybe_unused]] void* old) { CUDA(cudaFree(old)); }};
}

}  // namespace

std::vector<sw_device> built_devices() {
#ifdef SHARDWISE_TEST_CUDA
  return {SW_DEVICE_HOST, SW_DEVICE_CUDA};
#else
  return {SW_DEVICE_HOST};
#endif
}

testing::AssertionResult fails(sw_status actual, sw_status expected,
                               const std::vector<std::string>& words) {
  const std::string message = actual == SW_OK ? "" : sw_last_error();
  const auto is_in_message = [&](const std::string& word) {
    return message.find(word) != std::string::npos;
  };
  if (actual == expected && std::all_of(words.begin(), words.end(), is_in_message)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << actual << ": " << message;
}

void use_gpu([[maybe_unused]] int index) { CUDA(cudaSetDevice(index)); }

size_t bytes_in_use(sw_device device) {
  size_t free = 0;
  size_t total = 0;
  if (device == SW_DEVICE_CUDA) {
    CUDA(cudaMemGetInfo(&free, &total));
    return total - free;
  }
  std::ifstream status("/proc/self/smaps_rollup");
  // Pages of files are left out: they are code, and are shared with whatever else runs.
  for (std::string word; status >> word;) {
    size_t kibibytes = 0;
    if ((word == "Pss_Anon:" || word == "Pss_Shmem:") && status >> kibibytes)
      total += kibibytes << 10;
  }
  return total;
}

TestStream::TestStream(sw_device device, bool own) : device_(device) {
  if (!own) return;
  if (device == SW_DEVICE_HOST) {
    stream_ = sw::make_host_stream();
    return;
  }
#ifdef SHARDWISE_TEST_CUDA
  cudaStream_t stream = nullptr;
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  stream_.reset(stream, cudaStreamDestroy);
#endif
}

void TestStream::sync() const {
  if (device_ == SW_DEVICE_HOST) {
    sw::check(sw_stream_wait(*this, INFINITY));
  } else {
    CUDA(cudaStreamSynchronize(static_cast<cudaStream_t>(stream_.get())));
  }
}

void TestStream::write(void* to, Bytes bytes) const {
  if (device_ == SW_DEVICE_CUDA) {
    CUDA(cudaMemcpyAsync(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                         static_cast<cudaStream_t>(stream_.get())));
    return;
  }
  enqueue([to, kept = std::move(bytes)] {
    std::copy(kept.begin(), kept.end(), static_cast<std::byte*>(to));
  });
}

void TestStream::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  if (device_ == SW_DEVICE_HOST) return enqueue([=] { std::memcpy(to, from, bytes); });
  CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault,
                       static_cast<cudaStream_t>(stream_.get())));
}

// The simulator delays work by itself.
void TestStream::lag() const {
  if (device_ == SW_DEVICE_HOST && stream_ != nullptr) stall(std::chrono::milliseconds(2));
}

void TestStream::stall(std::chrono::milliseconds time) const {
  enqueue([time] { std::this_thread::sleep_for(time); });
}

void TestStream::enqueue(std::function<void()> work) const {
  using Work = std::function<void()>;
  const auto run = [](void* argument) { (*std::unique_ptr<Work>(static_cast<Work*>(argument)))(); };
  auto* kept = new Work(std::move(work));
  if (device_ == SW_DEVICE_HOST) {
    sw::check(sw_stream_enqueue(run, kept, *this));
  } else {
    CUDA(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream_.get()), run, kept));
  }
}

Bytes TestStream::read(const void* from, size_t bytes) const {
  Bytes result(bytes);
  if (device_ == SW_DEVICE_CUDA) {
    CUDA(cudaMemcpyAsync(result.data(), from, bytes, cudaMemcpyDeviceToHost,
                         static_cast<cudaStream_t>(stream_.get())));
  }
  sync();
  if (device_ == SW_DEVICE_HOST)
    std::copy_n(static_cast<const std::byte*>(from), bytes, result.data());
  return result;
}

Array::Array(sw_device device, sw_dtype dtype, const Values& values, size_t shift, void* memory)
    : device_(device),
      dtype_(dtype),
      count_(values.size()),
      start_(kGuardBytes + shift * width_of(dtype)) {
  const size_t bytes = start_ + count_ * width_of(dtype) + kGuardBytes;
  memory_ = memory != nullptr ? std::shared_ptr<std::byte>(memory_, static_cast<std::byte*>(memory))
                              : allocate(device, bytes);
  write(values);
}

void Array::write(const Values& values) const {
  Bytes all(start_, kGuard);
  const Bytes elements = encode(dtype_, values);
  all.insert(all.end(), elements.begin(), elements.end());
  all.resize(all.size() + kGuardBytes, kGuard);
  const TestStream stream(device_, false);
  stream.write(memory_.get(), std::move(all));
  stream.sync();
}

Bytes Array::bytes() const {
  const auto end = static_cast<ptrdiff_t>(start_ + count_ * width_of(dtype_));
  const Bytes all = TestStream(device_, false).read(memory_.get(), end + kGuardBytes);
  const auto first = all.begin() + static_cast<ptrdiff_t>(start_);
  EXPECT_EQ(std::count(all.begin(), first, kGuard), start_) << "written before its start";
  EXPECT_EQ(std::count(all.begin() + end, all.end(), kGuard), kGuardBytes)
      << "written past its end";
  return {first, all.begin() + end};
}

Tensors::Tensors(sw_context* context, std::vector<Array> members, size_t alignment)
    : arrays(std::move(members)) {
  std::vector<sw_tensor> tensors;
  tensors.reserve(arrays.size());
  for (const Array& array : arrays) tensors.push_back(array.tensor());
  list = sw::make_tensor_list(context, tensors, alignment);
}

std::vector<Values> Tensors::read() const {
  std::vector<Values> all;
  all.reserve(arrays.size());
  for (const Array& array : arrays) all.push_back(array.read());
  return all;
}

size_t Tensors::offset(size_t index) const {
  size_t offset = 0;
  sw::check(sw_tensor_list_offset(*this, index, &offset));
  return offset;
}

sw::Context make_context(sw_device device, int threads) {
  sw_context_options options = SW_CONTEXT_OPTIONS_INIT;
  options.device = device;
  options.threads = threads;
  return sw::make_context(&options);
}

}  // namespace shardwise::test
