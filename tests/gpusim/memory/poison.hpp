// Fills fresh memory with poison, a chunk at a time, when it is first reached. Programs allocate
// far more than their tests touch, and filling all of it would take most of their time.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace gpusim {

class LazyPoison {
 public:
  // Each chunk has a byte of state behind the data, where other processes that map it see it too.
  static size_t with_states(size_t size) { return size + size / kChunk + 1; }

  // `data` has room for `with_states(size)` bytes, which began as zeros.
  LazyPoison(std::byte* data, size_t size) : data_(data), size_(size) {}

  void reach(size_t offset, size_t size) const {
    for (size_t chunk = offset / kChunk; chunk * kChunk < offset + size; ++chunk) {
      if (state(chunk).load(std::memory_order_acquire) != kFilled) [[unlikely]] {
        fill(chunk);
      }
    }
  }

  // Leaves whole chunks that are still fresh untouched, since they are zeros.
  void zero(size_t offset, size_t size) const;

 private:
  enum State : uint8_t { kFresh, kFilling, kFilled };
  static constexpr size_t kChunk = 16 << 10;

  std::atomic_ref<State> state(size_t chunk) const {
    return std::atomic_ref(reinterpret_cast<State*>(data_ + size_)[chunk]);
  }
  void fill(size_t chunk) const;

  std::byte* data_;
  size_t size_;
};

}  // namespace gpusim
