// What happens where C meets C++: exceptions become statuses, and raw arguments become types.
#pragma once

#include <cstring>

#include "core/device.hpp"
#include "kernels/optimizer.hpp"
#include "shardwise/shardwise.h"

namespace shardwise {

// Keeps the current exception's message for sw_last_error, and returns its status.
sw_status report_current_exception() noexcept;

template <class Body>
sw_status guarded(const Body& body) noexcept {
  try {
    body();
    return SW_OK;
  } catch (...) {
    return report_current_exception();
  }
}

template <class T>
T& deref(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

// For the result of a call: null, unless the call succeeds.
template <class T>
T*& cleared(T** result, const char* name) {
  return deref(result, name) = nullptr;
}

// Read as an integer, since C lets an enum hold anything.
template <class Enum, class CEnum>
Enum to_enum(const CEnum& given, CEnum last, const char* type) {
  int32_t value = 0;
  std::memcpy(&value, &given, sizeof value);
  require(value >= 0 && value <= static_cast<int32_t>(last), value, " is not a valid ", type);
  return static_cast<Enum>(value);
}

inline Dtype to_dtype(const sw_dtype& dtype) { return to_enum<Dtype>(dtype, SW_U8, "sw_dtype"); }
inline Op to_op(const sw_op& op) { return to_enum<Op>(op, SW_OP_MAX, "sw_op"); }

inline DeviceChoice to_choice(const sw_device& device, int index) {
  require(index >= -1, "device_index must be -1 or a GPU's index, but is ", index);
  return {to_enum<DeviceKind>(device, SW_DEVICE_CUDA, "sw_device"), index};
}

// No struct has grown yet. When one does, its older sizes must stay valid, with defaults for the
// fields that they lack.
template <class T>
const T& checked(const T* given, const char* name) {
  const size_t size = deref(given, name).struct_size;
  require(size == sizeof(T), name, " has a struct_size of ", size, ", but this library expects ",
          sizeof(T), ". Start it from its SW_..._INIT macro; if you do, the program was built ",
          "for a newer Shardwise.");
  return *given;
}

template <class T>
T with_defaults(const T* given, const T& defaults, const char* name) {
  return given != nullptr ? checked(given, name) : defaults;
}

// Converts each struct of an array.
template <class T, class Convert>
auto read_array(const T* items, size_t count, size_t stride, const char* name,
                const Convert& convert) {
  constexpr size_t kMaxItems = size_t{1} << 24;
  require(count <= kMaxItems, count, " ", name, " are past the limit of ", kMaxItems);
  require(count == 0 || items != nullptr, name, " is NULL");
  require(stride >= sizeof(T) && stride <= 65536 && stride % alignof(T) == 0, "the stride of ",
          name, " is ", stride, ", but one of them takes ", sizeof(T), " bytes");
  std::vector<decltype(convert(*items))> converted;
  converted.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const auto* item = reinterpret_cast<const T*>(element(items, i * stride, Dtype::kU8));
    about(cat(name, "[", i, "]"), [&] { converted.push_back(convert(*item)); });
  }
  return converted;
}

inline Optimizer to_optimizer(const sw_optimizer* given) {
  const sw_optimizer& o = checked(given, "optimizer");
  const auto algorithm = to_enum<Algorithm>(o.algorithm, SW_EXTERNAL, "sw_algorithm");
  // What an algorithm does not use is not checked, and so is not kept.
  if (algorithm == Algorithm::kExternal) return {algorithm};
  const bool has_betas = algorithm != Algorithm::kSgd;
  return {algorithm,
          o.nesterov != 0,
          o.lr,
          o.weight_decay,
          has_betas ? o.beta1 : 0,
          has_betas ? o.beta2 : 0,
          has_betas ? o.eps : 0,
          o.momentum,
          o.dampening};
}

inline Clipping to_clipping(const sw_clipping* given) {
  const sw_clipping clipping = with_defaults(given, SW_CLIPPING_INIT, "clipping");
  return {clipping.max_norm, clipping.max_value};
}

// Each pair of enums is in the same order, and these hold their ends together.
static_assert(static_cast<int>(Status::kArgument) == SW_ERROR_ARGUMENT);
static_assert(static_cast<int>(Status::kSystem) == SW_ERROR_SYSTEM);
static_assert(static_cast<int>(Dtype::kU8) == SW_U8);
static_assert(static_cast<int>(Op::kMax) == SW_OP_MAX);
static_assert(static_cast<int>(Algorithm::kExternal) == SW_EXTERNAL);
static_assert(static_cast<int>(DeviceKind::kCuda) == SW_DEVICE_CUDA);

}  // namespace shardwise
