// Element types, typed ranges of memory, and arithmetic on their sizes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.hpp"

#ifdef __CUDACC__
#define SW_HOST_DEVICE __host__ __device__
#else
#define SW_HOST_DEVICE
#endif

namespace shardwise {

// As sw_dtype and sw_op.
enum class Dtype : uint8_t { kF64, kF32, kF16, kBF16, kI64, kI32, kU8 };
enum class Op : uint8_t { kSum, kAvg, kProd, kMin, kMax };

SW_HOST_DEVICE constexpr size_t size_of(Dtype dtype) {
  if (dtype == Dtype::kF16 || dtype == Dtype::kBF16) return 2;
  if (dtype == Dtype::kF32 || dtype == Dtype::kI32) return 4;
  return dtype == Dtype::kU8 ? 1 : 8;
}

// The types that kernels compute with: those that fp32 holds exactly.
SW_HOST_DEVICE constexpr bool is_trainable(Dtype dtype) {
  return dtype == Dtype::kF32 || dtype == Dtype::kF16 || dtype == Dtype::kBF16;
}

constexpr bool is_integer(Dtype dtype) { return dtype >= Dtype::kI64; }

inline const char* name_of(Dtype dtype) {
  constexpr std::array kNames = {"f64", "f32", "f16", "bf16", "i64", "i32", "u8"};
  return kNames.at(static_cast<size_t>(dtype));
}

inline const char* name_of(Op op) {
  constexpr std::array kNames = {"sum", "avg", "prod", "min", "max"};
  return kNames.at(static_cast<size_t>(op));
}

// No count or size in bytes may pass this, which leaves room to add and pad without overflow.
constexpr size_t kMaxCount = size_t{1} << 56;

inline size_t times(size_t a, size_t b) {
  size_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxCount, "a size of ", a, " x ",
          b, " is past the limit of 2^56");
  return product;
}

inline size_t plus(size_t a, size_t b) {
  require(a <= kMaxCount && b <= kMaxCount - a, "a size of ", a, " + ", b,
          " is past the limit of 2^56");
  return a + b;
}

SW_HOST_DEVICE constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
SW_HOST_DEVICE constexpr size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

// The address of element `index`. Like strchr, it leaves constness to the caller.
SW_HOST_DEVICE inline std::byte* element(const void* data, size_t index, Dtype dtype) {
  return static_cast<std::byte*>(const_cast<void*>(data)) + index * size_of(dtype);
}

template <class Void>
struct BasicBuffer {
  Void* data = nullptr;
  size_t count = 0;
  Dtype dtype = Dtype::kU8;

  SW_HOST_DEVICE size_t bytes() const { return count * size_of(dtype); }
  SW_HOST_DEVICE BasicBuffer slice(size_t first, size_t length) const {
    return {element(data, first, dtype), length, dtype};
  }
  template <class Const, class = std::enable_if_t<std::is_const_v<Const>>>
  SW_HOST_DEVICE operator BasicBuffer<Const>() const {
    return {data, count, dtype};
  }
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

inline bool overlap(ConstBuffer a, ConstBuffer b) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a.data);
  const auto b_begin = reinterpret_cast<uintptr_t>(b.data);
  return a.count > 0 && b.count > 0 && a_begin < b_begin + b.bytes() &&
         b_begin < a_begin + a.bytes();
}

}  // namespace shardwise
