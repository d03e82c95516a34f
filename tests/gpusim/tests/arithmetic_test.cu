// Compares arithmetic and conversions, bit for bit, with independent host implementations: mostly
// the ones in NVIDIA's headers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <random>

#include "harness.hpp"

namespace {

using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// Random bits that can be read as any type.
struct Operand {
  u64 bits;

  template <typename T>
  __host__ __device__ T as() const {
    T value;
    memcpy(static_cast<void*>(&value), &bits, sizeof value);
    return value;
  }
};

template <typename T>
__host__ __device__ u64 bits_of(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (value != value) return ~u64{0};  // The host has many NaNs.
  }
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

// Every 16-bit pattern, then values of every magnitude whose low bits make ties and near-ties.
std::vector<Operand> make_operands(u64 seed) {
  std::mt19937_64 random(seed);
  std::vector<Operand> operands;
  for (u64 i = 0; i < 1 << 16; ++i) {
    operands.push_back({i << 16 | (i * (2 * seed + 1) & 0xFFFF)});
    u64 bits = random() >> random() % 64 << random() % 64;
    if (i % 4 == 1) bits = bits_of(std::ldexp(static_cast<float>(bits % 8191), random() % 64 - 44));
    if (i % 4 == 2) {
      bits = bits_of(std::ldexp(static_cast<double>(bits % 8191), random() % 64 - 44));
    }
    bits += random() % 3 - 1;
    operands.push_back({i % 8 < 4 ? bits : bits ^ 0x8000'0000'8000'0000});
  }
  for (float special : {0.f, -0.f, INFINITY, -INFINITY, NAN, 65520.f}) {
    operands.push_back({bits_of(special)});
  }
  std::shuffle(operands.begin(), operands.end(), random);
  return operands;
}

using Reference = u64 (*)(Operand, Operand, Operand);
using Kernel = void (*)(const Operand*, const Operand*, const Operand*, u64*, int);

void compare(Kernel kernel, Reference reference) {
  static const std::vector<Operand> host[] = {make_operands(1), make_operands(2), make_operands(3)};
  static const Operand* device[] = {upload(host[0]), upload(host[1]), upload(host[2])};
  static const int count = host[0].size();
  static u64* output = device_array<u64>(count);
  kernel<<<(count + 255) / 256, 256>>>(device[0], device[1], device[2], output, count);
  const std::vector<u64> results = download(output, count);
  for (int i = 0; i < count; ++i) {
    const u64 expected = reference(host[0][i], host[1][i], host[2][i]);
    if (results[i] == expected) continue;
    FAIL() << std::hex << "got " << results[i] << " instead of " << expected << " for "
           << host[0][i].bits << ", " << host[1][i].bits << ", " << host[2][i].bits;
  }
}

// Checks that two expressions of `a`, `b` and `c`, which have type T, agree on device and host.
#define AGREE(name, T, on_device, on_host)                                                      \
  __global__ void name(const Operand* x, const Operand* y, const Operand* z, u64* out, int n) { \
    const int i = blockIdx.x * blockDim.x + threadIdx.x;                                        \
    if (i >= n) return;                                                                         \
    [[maybe_unused]] const T a = x[i].as<T>(), b = y[i].as<T>(), c = z[i].as<T>();              \
    out[i] = bits_of(on_device);                                                                \
  }                                                                                             \
  TEST(Arithmetic, name) {                                                                      \
    compare(name, [](Operand x, Operand y, Operand z) {                                         \
      [[maybe_unused]] const T a = x.as<T>(), b = y.as<T>(), c = z.as<T>();                     \
      return bits_of(on_host);                                                                  \
    });                                                                                         \
  }
#define SAME(name, T, expression) AGREE(name, T, expression, expression)

// Packs the results of a conversion to 16 bits in its four rounding modes.
#define ALL_MODES(f)                                                          \
  (bits_of(f##_rn(a)) | bits_of(f##_rz(a)) << 16 | bits_of(f##_rd(a)) << 32 | \
   bits_of(f##_ru(a)) << 48)

template <typename F>
auto rounded(int mode, F compute) {
  std::fesetround(mode);
  const volatile auto result = compute();
  std::fesetround(FE_TONEAREST);
  return result;
}
#define ROUNDED(mode, expression) rounded(mode, [&] { return expression; })

SAME(FloatToHalf, float, ALL_MODES(__float2half))
SAME(FloatToBfloat, float, ALL_MODES(__float2bfloat16))
SAME(IntToHalf, int, ALL_MODES(__int2half))
SAME(LongToBfloat, i64, __ll2bfloat16_rn(a))
SAME(DoubleToHalf, double, __double2half(a))
SAME(DoubleToBfloat, double, __double2bfloat16(a))
SAME(FloatsToHalves, float, __floats2half2_rn(a, b))
SAME(FloatsToBfloats, float, __floats2bfloat162_rn(a, b))
SAME(HalfToFloat, __half, __half2float(a))
SAME(BfloatToFloat, __nv_bfloat16, __bfloat162float(a))
SAME(HalfToInt, __half, __half2int_rz(a))
SAME(HalfToUnsignedLong, __half, __half2ull_rz(a))
SAME(BfloatToShort, __nv_bfloat16, __bfloat162short_rz(a))
SAME(FloatsToE4M3, float, __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3))
SAME(FloatsToE5M2, float, __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E5M2))
SAME(HalvesToE4M3, __half2, __nv_cvt_halfraw2_to_fp8x2(a, __NV_SATFINITE, __NV_E4M3))
SAME(E4M3ToHalves, uint16_t, __nv_cvt_fp8x2_to_halfraw2(a, __NV_E4M3))
SAME(E5M2ToHalves, uint16_t, __nv_cvt_fp8x2_to_halfraw2(a, __NV_E5M2))
SAME(DoubleToFloat, double, static_cast<float>(a))
SAME(LongToFloat, i64, static_cast<float>(a))
SAME(UnsignedLongToDouble, u64, static_cast<double>(a))
SAME(Narrowing, i64, static_cast<int8_t>(a) + static_cast<uint16_t>(b) + i64{static_cast<int>(c)})
AGREE(LongToFloatUp, i64, __ll2float_ru(a), ROUNDED(FE_UPWARD, static_cast<float>(a)))
AGREE(DoubleToFloatDown, double, __double2float_rd(a), ROUNDED(FE_DOWNWARD, static_cast<float>(a)))
AGREE(FloatToInt, float, __float2int_rn(a),
      a != a ? 0 : static_cast<int>(std::clamp<double>(std::rint(a), INT32_MIN, INT32_MAX)))

SAME(HalfAdd, __half2, __hadd2(a, b))
SAME(HalfMultiply, __half2, __hmul2(a, b))
SAME(HalfMax, __half2, __hmax2(a, b))
SAME(HalfCompare, __half2, __hltu2_mask(a, b))
SAME(BfloatSubtract, __nv_bfloat162, __hsub2(a, b))
SAME(BfloatMultiply, __nv_bfloat16, __hmul(a, b))
SAME(BfloatMinNan, __nv_bfloat16, __hmin_nan(a, __nv_bfloat16(1.f)))
// 1.5 * (1 + 2^-7) is a tie, which the tiny addend has to break.
AGREE(BfloatFmaRoundsOnce, u32,
      __hfma(__nv_bfloat16(1.5f), __ushort_as_bfloat16(0x3F81), __ushort_as_bfloat16(1 | a << 15)),
      static_cast<uint16_t>(a & 1 ? 0x3FC1 : 0x3FC2))

SAME(Fma, float, fmaf(a, b, c))
SAME(DoubleFma, double, fma(a, b, c))
SAME(Divide, float, a / b)
SAME(SquareRoot, double, sqrt(a))
SAME(Floor, float, floorf(a))
SAME(CopySign, float, copysignf(a, b))
SAME(FloatCompare, float, (a < b) | !(a >= c) << 1 | (b != c) << 2)
AGREE(AddDown, float, __fadd_rd(a, b), ROUNDED(FE_DOWNWARD, a + b))
AGREE(MultiplyToZero, double, __dmul_rz(a, b), ROUNDED(FE_TOWARDZERO, a* b))
AGREE(Saturate, float, __saturatef(a), a > 0 ? std::min(a, 1.f) : 0.f)
// These run NVIDIA's own implementations, which lean on many instructions.
AGREE(Pow, u32, fabsf(powf(1.5f, a % 64) / pow(1.5, a % 64 * 1.0) - 1) < 1e-6f, true)
AGREE(Sine, float, !(fabs(sinf(a) - sin(double{a})) > 1e-6), true)

SAME(SignedDivide, int, b > 0 ? a / b + (c % b ^ 1) * i64{3} : 0)
SAME(UnsignedDivide, u64, b ? a / b ^ c % b : 0)
SAME(Shifts, i64, a >> (b & 63) ^ static_cast<u32>(a) >> (c & 31) ^ u64(a) << (c & 63))
SAME(Wide, u64, static_cast<u64>((__uint128_t{a} * b + (__uint128_t{c} << 40) - b) >> 50))
SAME(MinMax, int, (a < b ? a : b) ^ (u32(b) > u32(c) ? b : c))
SAME(BitField, int, static_cast<int>(u32(a) << 7) >> 20 ^ (b >> 9 & 0x3FF))
SAME(WideDivision, i64, static_cast<i64>((__int128{a} * 77 + b) / (__int128{c} | 1)))
AGREE(MultiplyHigh, i64, __mul64hi(a, b), static_cast<i64>(__int128{a} * b >> 64))
AGREE(BitCounts, u64, __popcll(a) << 8 | __clzll(a | 1),
      __builtin_popcountll(a) << 8 | __builtin_clzll(a | 1))
AGREE(AbsoluteDifference, int, __sad(a, b, c), static_cast<u32>(std::abs(i64{a} - b) + c))
AGREE(FindFirst, int, __ffs(a), __builtin_ffs(a))
AGREE(Permute, u32, __byte_perm(a, b, 0x4123), (__builtin_bswap32(a) & 0xFFFFFF) | b << 24)
AGREE(FunnelShift, u32, __funnelshift_r(a, b, c), static_cast<u32>((u64{b} << 32 | a) >> c % 32))

__device__ u32 Majority(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE8;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
AGREE(LookUpTable, u32, Majority(a, b, c), (a & b) | (a & c) | (b & c))

__device__ float add_flushed(float a, float b) {
  asm("add.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
AGREE(FlushToZero, float, add_flushed(a, b), flush(flush(a) + flush(b)))

}  // namespace
