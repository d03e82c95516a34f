// Typed ranges of memory, and arithmetic on their sizes.
#pragma once

#include "core/dtype.hpp"
#include "core/error.hpp"

namespace shardwise {

// The reduction operations, with the values of sw_op.
enum class Op : uint8_t { kSum, kAvg, kProd, kMin, kMax, kAnd, kOr, kXor };

SW_HOST_DEVICE constexpr bool is_bitwise(Op op) {
  return op == Op::kAnd || op == Op::kOr || op == Op::kXor;
}

inline const char* name_of(Op op) {
  constexpr std::array kNames = {"sum", "avg", "prod", "min", "max", "and", "or", "xor"};
  return kNames.at(static_cast<size_t>(op));
}

// No count or size in bytes may pass this, which leaves room to add and pad without overflow.
constexpr size_t kMaxCount = size_t{1} << 56;

// `times` and `plus` multiply and add sizes, and throw if the result is above kMaxCount.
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

// Returns how many elements of `type.carrier` hold `values` values of `type`.
inline size_t carrier_count(const ElementType& type, size_t values) {
  if (type.is_arithmetic) return values;
  if (type.bits % 8 == 0) return times(values, type.bits / 8);
  require(values * type.bits % 8 == 0, values, " values of ", type.name, " are not whole bytes");
  return values * type.bits / 8;
}

SW_HOST_DEVICE constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
SW_HOST_DEVICE constexpr size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

// Returns the address of element `index`. Like strchr, it leaves constness to the caller.
SW_HOST_DEVICE inline std::byte* element(const void* data, size_t index, Dtype dtype) {
  return static_cast<std::byte*>(const_cast<void*>(data)) + index * size_of(dtype);
}

// A view of `count` elements in host or device memory, which it does not own.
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
