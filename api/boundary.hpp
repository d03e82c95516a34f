// What happens where C meets C++: exceptions become statuses, and raw arguments become types.
#pragma once

#include <cstring>

#include "core/device.hpp"
#include "kernels/optimizer.hpp"
#include "launch/report.hpp"
#include "sharding/config.hpp"
#include "shardwise/shardwise.h"

namespace shardwise {

// Keeps the current exception's message for sw_last_error, and returns its status.
sw_status report_current_exception() noexcept;

// Runs the body of a C function, and turns what it throws into a status.
template <class Body>
sw_status guarded(const Body& body) noexcept {
  launch::show_life();
  try {
    body();
    return SW_OK;
  } catch (...) {
    return report_current_exception();
  }
}

// Returns what a caller's pointer points at. Throws if it is NULL or misaligned.
template <class T>
T& deref(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  require(reinterpret_cast<uintptr_t>(pointer) % alignof(T) == 0, name, " is not aligned to ",
          alignof(T), " bytes");
  return *pointer;
}

// Returns a caller's pointer, which may be NULL. Throws if it is misaligned.
template <class T>
T* aligned(T* pointer, const char* name) {
  return pointer != nullptr ? &deref(pointer, name) : nullptr;
}

// Sets an output pointer to null, so that it is null if the call fails, and returns it.
template <class T>
T*& cleared(T** result, const char* name) {
  return deref(result, name) = nullptr;
}

// Converts a C enum whose last value is `last`. It is read as an integer, since C lets an enum hold
// any value.
template <class Enum, class CEnum>
Enum to_enum(const CEnum& given, CEnum last, const char* type) {
  int32_t value = 0;
  std::memcpy(&value, &given, sizeof value);
  require(value >= 0 && value <= static_cast<int32_t>(last), value, " is not a valid ", type);
  return static_cast<Enum>(value);
}

inline const ElementType& to_element_type(const sw_dtype& dtype) {
  return kElementTypes[to_enum<size_t>(dtype, SW_C128, "sw_dtype")];
}

inline sw_dtype to_c(const ElementType& type) {
  return static_cast<sw_dtype>(&type - kElementTypes.data());
}

inline Dtype to_dtype(const sw_dtype& dtype) {
  const ElementType& type = to_element_type(dtype);
  require(type.is_arithmetic, "the sw_dtype ", type.name,
          " is only for frozen parameters and buffers",
          dtype <= SW_F8_E5M2 ? ", and collectives" : "", ": pass its bytes as SW_U8");
  return type.carrier;
}

// As `to_dtype`, for collectives and messages, which take more types.
inline Dtype to_comm_dtype(const sw_dtype& dtype) {
  const sw_dtype valid = to_c(to_element_type(dtype));
  return valid <= SW_F8_E5M2 ? static_cast<Dtype>(valid) : to_dtype(valid);
}

inline DeviceChoice to_choice(const sw_device& device, int index) {
  require(index >= -1, "device_index must be -1 or a GPU's index, but is ", index);
  return {to_enum<DeviceKind>(device, SW_DEVICE_CUDA, "sw_device"), index};
}

// The size of a struct in the first release that had it, which is the least that a program may
// pass. A struct that grows needs a specialization here.
template <class T>
constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<sw_comm_options> = offsetof(sw_comm_options, lightweight);
template <>
inline constexpr size_t kFirstSize<sw_engine_options> = offsetof(sw_engine_options, allocator);
template <>
inline constexpr size_t kFirstSize<sw_save_options> = offsetof(sw_save_options, buffers);
template <>
inline constexpr size_t kFirstSize<sw_load_options> = offsetof(sw_load_options, skip);
template <>
inline constexpr size_t kFirstSize<sw_memory_report> = offsetof(sw_memory_report, idle);
template <>
inline constexpr size_t kFirstSize<sw_spawn_options> = offsetof(sw_spawn_options, max_restarts);

template <class T>
void check_size(size_t size, const char* name, const char* measure) {
  require(size >= kFirstSize<T> && size <= 4096 && size % alignof(T) == 0, name, " has a ", measure,
          " of ", size, ", but this library expects ", sizeof(T),
          ". Use sizeof, or the struct's SW_..._INIT macro.");
}

// Reads a struct that a program of any release has passed. Fields that the program's release lacks
// read as 0. Fields that this library lacks must be 0.
template <class T>
T read_struct(const T* given, size_t size, const char* name, const char* measure) {
  check_size<T>(size, name, measure);
  const std::string_view bytes(reinterpret_cast<const char*>(given), size);
  require(bytes.find_first_not_of('\0', sizeof(T)) == bytes.npos, name,
          " has a field set that needs a later Shardwise than " SHARDWISE_VERSION);
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  if constexpr (requires { value.reserved; }) require(value.reserved == 0, "reserved must be 0");
  return value;
}

// Reads a struct that starts with its `struct_size`.
template <class T>
T checked(const T* given, const char* name) {
  return read_struct(given, deref(given, name).struct_size, name, "struct_size");
}

// Reads a struct that starts with its `struct_size`, or returns `defaults` for NULL.
template <class T>
T with_defaults(const T* given, const T& defaults, const char* name) {
  return given != nullptr ? checked(given, name) : defaults;
}

// Writes as much of `value` as the caller's struct has room for. `checked` must have accepted that
// struct.
template <class T>
void fill_in(T* result, T value) {
  value.struct_size = result->struct_size;
  std::memcpy(result, &value, std::min<size_t>(value.struct_size, sizeof value));
}

// Reads a caller's array of structs that lie `stride` bytes apart, and returns `convert` of each.
// An error names the item.
template <class T, class Convert>
auto read_array(const T* items, size_t count, size_t stride, const char* name,
                const Convert& convert) {
  constexpr size_t kMaxItems = size_t{1} << 24;
  require(count <= kMaxItems, count, " ", name, " are past the limit of ", kMaxItems);
  if (count > 0) deref(items, name);
  std::vector<decltype(convert(*items))> converted;
  converted.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const auto* item = reinterpret_cast<const T*>(element(items, i * stride, Dtype::kU8));
    about(cat(name, "[", i, "]"),
          [&] { converted.push_back(convert(read_struct(item, stride, "it", "stride"))); });
  }
  return converted;
}

// Copies a name that the caller has passed. Throws unless it is UTF-8 of at most `limit` bytes.
inline std::string to_name(const char* name, const char* what, size_t limit = kMaxNameBytes) {
  require(strnlen(&deref(name, what), limit + 1) <= limit, what, " is past the limit of ", limit,
          " bytes");
  require(is_utf8(name), what, " is not UTF-8");
  return name;
}

inline Optimizer to_optimizer(const sw_optimizer* given) {
  const sw_optimizer o = checked(given, "optimizer");
  const auto algorithm = to_enum<Algorithm>(o.algorithm, SW_EXTERNAL, "sw_algorithm");
  // Settings that an algorithm does not use are not validated, so they are left at 0.
  if (algorithm == Algorithm::kExternal) return {algorithm};
  const bool has_betas = algorithm != Algorithm::kSgd;
  return {.algorithm = algorithm,
          .nesterov = o.nesterov != 0,
          .lr = o.lr,
          .weight_decay = o.weight_decay,
          .beta1 = has_betas ? o.beta1 : 0,
          .beta2 = has_betas ? o.beta2 : 0,
          .eps = has_betas ? o.eps : 0,
          .momentum = o.momentum,
          .dampening = o.dampening};
}

inline sw_optimizer to_c(const Optimizer& optimizer) {
  return {.struct_size = sizeof(sw_optimizer),
          .algorithm = static_cast<sw_algorithm>(optimizer.algorithm),
          .nesterov = optimizer.nesterov,
          .lr = optimizer.lr,
          .weight_decay = optimizer.weight_decay,
          .beta1 = optimizer.beta1,
          .beta2 = optimizer.beta2,
          .eps = optimizer.eps,
          .momentum = optimizer.momentum,
          .dampening = optimizer.dampening};
}

inline Clipping to_clipping(const sw_clipping* given) {
  const sw_clipping clipping = with_defaults(given, SW_CLIPPING_INIT, "clipping");
  return {.max_norm = clipping.max_norm, .max_value = clipping.max_value};
}

// Each C++ enum has the values of its C counterpart. These check the ends of each range.
static_assert(static_cast<int>(Status::kArgument) == SW_ERROR_ARGUMENT);
static_assert(static_cast<int>(Status::kDiverged) == SW_ERROR_DIVERGED);
static_assert(static_cast<int>(Status::kSystem) == SW_ERROR_SYSTEM);
static_assert(static_cast<int>(Dtype::kF8E5M2) == SW_F8_E5M2);
static_assert(kElementTypes.size() == SW_C128 + 1);
static_assert(static_cast<int>(Op::kXor) == SW_OP_XOR);
static_assert(static_cast<int>(Algorithm::kExternal) == SW_EXTERNAL);
static_assert(static_cast<int>(DeviceKind::kCuda) == SW_DEVICE_CUDA);

}  // namespace shardwise
