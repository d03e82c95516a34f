// Integer arithmetic. Where the low bits of the result do not depend on the type, one 64-bit
// handler serves every width.
#include <algorithm>

#include "ptx/instructions/handlers.hpp"

namespace gpusim::ptx {
namespace {

using Wide = __int128;

// The whole product, modulo 2^128.
template <typename T>
auto full_product(T a, T b) {
  using Result = std::conditional_t<sizeof(T) == 8, Wide, int64_t>;
  return static_cast<Result>(a) * static_cast<Result>(b);
}

template <typename T>
u64 high_product(T a, T b) {
  return full_product(a, b) >> (8 * sizeof(T));
}

// add, sub and mad with a carry in, out or both.
enum CarryFlags : uint8_t { kCarryIn = 1, kCarryOut = 2, kSubtract = 4, kLow = 8, kHigh = 16 };

void run_with_carry(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const int flags = instruction.modifiers.variant;
  const Type type = instruction.modifiers.type;
  const Type unsigned_type{Type::kUnsigned, type.bits};
  for (int lane : Lanes(lanes)) {
    const auto source = [&](int i) { return warp.row(instruction.rows[i])[lane]; };
    u64 a = source(1);
    u64 b = source(2);
    if (flags & (kLow | kHigh)) {
      const Wide product = type.is_signed() ? full_product<int64_t>(type.extend(a), type.extend(b))
                                            : full_product(type.extend(a), type.extend(b));
      a = product >> (flags & kHigh ? type.bits : 0);
      b = source(3);
    }
    uint64_t& carry = warp.row(kCarryRow)[lane];
    // A subtraction adds the complement, so its flag means "no borrow". nvcc's 128-bit division
    // reads that flag with addc.
    const bool subtracts = flags & kSubtract;
    const Wide sum = Wide{unsigned_type.extend(a)} + unsigned_type.extend(subtracts ? ~b : b) +
                     (flags & kCarryIn ? carry & 1 : subtracts);
    warp.row(instruction.rows[0])[lane] = sum;
    if (flags & kCarryOut) carry = sum >> type.bits & 1;
  }
}

Handler with_carry(Decoder& d, int flags) {
  d.expect(d.row_count() == (flags & (kLow | kHigh) ? 4 : 3));
  if (d.take("cc")) flags |= kCarryOut;
  d.modifiers().variant = flags;
  return run_with_carry;
}

int take_half(Decoder& d) { return d.take_variant({"lo", "hi"}) == 0 ? kLow : kHigh; }

u64 saturate32(int64_t value) { return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX); }

Handler add(Decoder& d) {
  if (d.take("cc")) return with_carry(d, kCarryOut);
  if (d.take("sat")) {
    return lanewise<int, int>(d, [](int64_t a, int64_t b) { return saturate32(a + b); });
  }
  return lanewise<u64, u64>(d, [](u64 a, u64 b) { return a + b; });
}

Handler subtract(Decoder& d) {
  if (d.take("cc")) return with_carry(d, kSubtract | kCarryOut);
  if (d.take("sat")) {
    return lanewise<int, int>(d, [](int64_t a, int64_t b) { return saturate32(a - b); });
  }
  return lanewise<u64, u64>(d, [](u64 a, u64 b) { return a - b; });
}

Handler multiply(Decoder& d) {
  if (d.take("lo")) return lanewise<u64, u64>(d, [](u64 a, u64 b) { return a * b; });
  if (d.take("hi")) return integer_binary(d, [](auto a, auto b) { return high_product(a, b); });
  d.expect(d.take("wide"));
  return integer_binary(d, [](auto a, auto b) -> u64 { return full_product(a, b); });
}

Handler multiply_add(Decoder& d) {
  if (d.take("cc")) return with_carry(d, take_half(d) | kCarryOut);
  if (d.take("lo")) {
    return lanewise<u64, u64, u64>(d, [](u64 a, u64 b, u64 c) { return a * b + c; });
  }
  if (d.take("hi")) return with_carry(d, kHigh);
  d.expect(d.take("wide"));
  return with_integer_type(d.type(), [&]<typename T>(T) {
    return lanewise<T, T, u64>(d, [](T a, T b, u64 c) -> u64 { return full_product(a, b) + c; });
  });
}

Handler multiply24(Decoder& d) {
  d.take_variant({"lo", "hi"});
  return lanewise<u64, u64>(d, [](const Modifiers& m, u64 a, u64 b) {
    const Type type{m.type.kind, 24};
    return type.extend(a) * type.extend(b) >> (16 * m.variant);
  });
}

// PTX leaves division by zero unspecified; neither it nor overflow may trap on the host.
template <typename T>
T quotient(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return -a;
  return b == 0 ? T(-1) : a / b;
}

Handler divide(Decoder& d) {
  return integer_binary(d, [](auto a, auto b) { return quotient(a, b); });
}
Handler remainder(Decoder& d) {
  return integer_binary(d, [](auto a, auto b) { return a - quotient(a, b) * b; });
}
Handler negate(Decoder& d) {
  return lanewise<u64>(d, [](u64 a) { return -a; });
}
Handler absolute(Decoder& d) {
  return integer_unary(d, [](auto a) { return a > 0 ? a : -a; });
}
Handler minimum(Decoder& d) {
  return integer_binary(d, [](auto a, auto b) { return a < b ? a : b; });
}
Handler maximum(Decoder& d) {
  return integer_binary(d, [](auto a, auto b) { return a < b ? b : a; });
}

Handler sum_of_absolute_difference(Decoder& d) {
  return with_integer_type(d.type(), [&]<typename T>(T) {
    return lanewise<T, T, T>(d, [](T a, T b, T c) { return c + (a < b ? b - a : a - b); });
  });
}

constexpr Definition kTable[] = {
    {"add", add},
    {"sub", subtract},
    {"mul", multiply},
    {"mad", multiply_add},
    {"mul24", multiply24},
    {"div", divide},
    {"rem", remainder},
    {"neg", negate},
    {"abs", absolute},
    {"min", minimum},
    {"max", maximum},
    {"sad", sum_of_absolute_difference},
    {"addc", [](Decoder& d) { return with_carry(d, kCarryIn); }},
    {"subc", [](Decoder& d) { return with_carry(d, kCarryIn | kSubtract); }},
    {"madc", [](Decoder& d) { return with_carry(d, kCarryIn | take_half(d)); }},
};

}  // namespace

const Definitions kIntegerInstructions = kTable;

}  // namespace gpusim::ptx
