// Memory and streams as a user of either device has them, so that a test is written once.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "tests/support/numbers.hpp"

namespace shardwise::test {

// A suite whose tests run as Name/host and, if CUDA is built, Name/cuda.
class OnEachDevice : public testing::TestWithParam<sw_device> {
 protected:
  static sw_device device() { return GetParam(); }
  static bool on_host() { return GetParam() == SW_DEVICE_HOST; }
};

std::vector<sw_device> built_devices();

#define RUN_ON_EACH_DEVICE(Suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(built_devices()), [](auto test) { \
    return std::string(test.param == SW_DEVICE_HOST ? "host" : "cuda");                 \
  })

// Whether a call returned `expected`, with a message that has every one of `words`.
testing::AssertionResult fails(sw_status actual, sw_status expected,
                               const std::vector<std::string>& words = {});

void use_gpu(int index);
// What this process holds: its proportional share of the pages that it maps, or of its GPU.
size_t bytes_in_use(sw_device device);

// The null stream, or one of its own that nothing else waits for.
class TestStream {
 public:
  explicit TestStream(sw_device device, bool own = true);

  operator sw_stream() const { return stream_.get(); }  // NOLINT(google-explicit-constructor)
  sw_device device() const { return device_; }
  void sync() const;
  // In the stream's order. Only read waits.
  void write(void* to, Bytes bytes) const;
  void copy(void* to, const void* from, size_t bytes) const;
  Bytes read(const void* from, size_t bytes) const;
  // Holds up the work that follows, but not the caller.
  void lag() const;
  void stall(std::chrono::milliseconds time) const;

 private:
  void enqueue(std::function<void()> work) const;

  sw_device device_;
  std::shared_ptr<void> stream_;
};

// Elements between guard bytes, which must still be whole whenever the elements are read.
class Array {
 public:
  // The elements start `shift` elements past an aligned address, in `memory` if that is given.
  Array(sw_device device, sw_dtype dtype, const Values& values, size_t shift = 0,
        void* memory = nullptr);
  // The room that `memory` must have beyond the elements.
  static constexpr size_t kSlack = 1024;

  template <class T = void>
  T* data(size_t index = 0) const {
    return reinterpret_cast<T*>(memory_.get() + start_ + index * width_of(dtype_));
  }
  size_t count() const { return count_; }
  size_t size() const { return count_ * width_of(dtype_); }
  sw_tensor tensor() const { return {data(), count_, dtype_, 0}; }

  // In order with no stream but one that is given.
  void write(const Values& values) const;
  Bytes bytes() const;
  Values read() const { return decode(dtype_, bytes()); }
  Values read(const TestStream& stream) const {
    return decode(dtype_, stream.read(data(), size()));
  }
  double scalar() const { return read().at(0); }

 private:
  sw_device device_;
  sw_dtype dtype_;
  size_t count_;
  size_t start_;
  std::shared_ptr<std::byte> memory_;
};

// Arrays, and a list of them.
struct Tensors {
  Tensors(sw_context* context, std::vector<Array> members, size_t alignment = 0);

  operator sw_tensor_list*() const { return list.get(); }  // NOLINT(google-explicit-constructor)
  std::vector<Values> read() const;
  size_t offset(size_t index) const;
  size_t flat_count() const { return offset(arrays.size()); }

  std::vector<Array> arrays;
  sw::TensorList list;
};

sw::Context make_context(sw_device device, int threads = 0);

}  // namespace shardwise::test
