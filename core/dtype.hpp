// Element types, and the one table of their traits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define SW_HOST_DEVICE __host__ __device__
#else
#define SW_HOST_DEVICE
#endif

namespace shardwise {

// The types that collectives take: the first values of sw_dtype. Kernels take those up to kU8.
enum class Dtype : uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kI64,
  kI32,
  kU8,
  kI8,
  kI16,
  kU16,
  kU32,
  kU64,
  kBool,
  kF8E4M3,
  kF8E5M2
};

// The types that fp32 holds exactly, and so can be trained and cast to one another.
SW_HOST_DEVICE constexpr bool is_trainable(Dtype dtype) {
  return dtype == Dtype::kF32 || dtype == Dtype::kF16 || dtype == Dtype::kBF16;
}

// The traits of an sw_dtype. Kernels and engines store and move a type that is not arithmetic as
// bytes.
struct ElementType {
  enum class Kind : uint8_t { kFloat, kInteger, kBool, kComplex };

  const char* name;
  // Its name in manifests, and in safetensors files unless `is_in_safetensors` is false.
  const char* file_name;
  size_t bits;
  Kind kind;
  bool is_arithmetic = false;
  // The type of the buffers that hold it.
  Dtype carrier = Dtype::kU8;
  bool is_in_safetensors = true;

  constexpr bool is_trainable() const { return shardwise::is_trainable(carrier); }
};

// Every element type, in the order of sw_dtype.
inline constexpr auto kElementTypes = [] {
  using Kind = ElementType::Kind;
  return std::to_array<ElementType>({
      {"f64", "F64", 64, Kind::kFloat, true, Dtype::kF64},
      {"f32", "F32", 32, Kind::kFloat, true, Dtype::kF32},
      {"f16", "F16", 16, Kind::kFloat, true, Dtype::kF16},
      {"bf16", "BF16", 16, Kind::kFloat, true, Dtype::kBF16},
      {"i64", "I64", 64, Kind::kInteger, true, Dtype::kI64},
      {"i32", "I32", 32, Kind::kInteger, true, Dtype::kI32},
      {"u8", "U8", 8, Kind::kInteger, true, Dtype::kU8},
      {"i8", "I8", 8, Kind::kInteger},
      {"i16", "I16", 16, Kind::kInteger},
      {"u16", "U16", 16, Kind::kInteger},
      {"u32", "U32", 32, Kind::kInteger},
      {"u64", "U64", 64, Kind::kInteger},
      {"bool", "BOOL", 8, Kind::kBool},
      {"f8_e4m3", "F8_E4M3", 8, Kind::kFloat},
      {"f8_e5m2", "F8_E5M2", 8, Kind::kFloat},
      {"f8_e4m3fnuz", "F8_E4M3FNUZ", 8, Kind::kFloat},
      {"f8_e5m2fnuz", "F8_E5M2FNUZ", 8, Kind::kFloat},
      {"f8_e8m0", "F8_E8M0", 8, Kind::kFloat},
      {"f6_e2m3", "F6_E2M3", 6, Kind::kFloat},
      {"f6_e3m2", "F6_E3M2", 6, Kind::kFloat},
      {"f4", "F4", 4, Kind::kFloat},
      {"c32", "C32", 32, Kind::kComplex, false, Dtype::kU8, false},
      {"c64", "C64", 64, Kind::kComplex},
      {"c128", "C128", 128, Kind::kComplex, false, Dtype::kU8, false},
  });
}();

constexpr const ElementType& element_type(Dtype dtype) {
  return kElementTypes[static_cast<size_t>(dtype)];
}

constexpr const char* name_of(Dtype dtype) { return element_type(dtype).name; }
constexpr bool is_float(Dtype dtype) {
  return element_type(dtype).kind == ElementType::Kind::kFloat;
}
// Whether it is a float that is computed with as fp32, and rounded afterwards.
constexpr bool is_narrow_float(Dtype dtype) {
  return is_float(dtype) && element_type(dtype).bits < 32;
}

// Returns the bytes of an element. GPU kernels cannot read kElementTypes, so this repeats its
// sizes, and the static_assert below compares the two.
SW_HOST_DEVICE constexpr size_t size_of(Dtype dtype) {
  // A hexadecimal digit for each type, with the first type's last.
  return 0x111842211482248ULL >> 4 * static_cast<int>(dtype) & 0xF;
}

constexpr bool table_agrees_with_dtype() {
  bool agrees = true;
  for (size_t i = 0; i <= static_cast<size_t>(Dtype::kF8E5M2); ++i) {
    const ElementType& type = kElementTypes[i];
    agrees &= type.bits == 8 * size_of(static_cast<Dtype>(i));
    agrees &= !type.is_arithmetic || type.carrier == static_cast<Dtype>(i);
  }
  return agrees;
}
static_assert(table_agrees_with_dtype());

}  // namespace shardwise
