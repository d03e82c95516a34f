#include "tests/support/numbers.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <type_traits>
#include <utility>

namespace shardwise::test {
namespace {

// As ldexp and ilogb, which would take most of the time of some tests.
double power_of_two(int exponent) { return std::bit_cast<double>(int64_t{exponent + 1023} << 52); }
int exponent_of(double value) { return (std::bit_cast<int64_t>(value) >> 52 & 0x7FF) - 1023; }

// A 16-bit float.
struct Format {
  int fraction_bits;
  int bias;

  static Format of(sw_dtype dtype) { return dtype == SW_F16 ? Format{10, 15} : Format{7, 127}; }
  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity();
    const int exponent = std::max(exponent_of(value), 1 - bias);
    const double steps = std::rint(std::abs(value) * power_of_two(fraction_bits - exponent));
    const int code = ((exponent + bias - 1) << fraction_bits) + static_cast<int>(steps);
    return sign | std::min(code, infinity());
  }

  double decode(uint16_t bits) const {
    const int code = bits & 0x7FFF;
    const int exponent = std::max(code >> fraction_bits, 1);
    const int steps = code - ((exponent - 1) << fraction_bits);
    const double finite = steps * power_of_two(exponent - bias - fraction_bits);
    const double magnitude = code > infinity() ? NAN : code == infinity() ? INFINITY : finite;
    return std::copysign(magnitude, 0x7FFF - bits);
  }
};

// An 8-bit float, by a table of its codes. E4M3 saturates, and E5M2 has infinity as its next step.
class Float8Table {
 public:
  explicit Float8Table(int fraction_bits) : overflow_(fraction_bits == 2 ? 0x7C : 0x7F) {
    const int bias = fraction_bits == 2 ? 15 : 7;
    for (int code = 0; code <= overflow_; ++code) {
      const int exponent = code >> fraction_bits;
      const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
      sizes_.push_back(std::ldexp(fraction + (exponent > 0), std::max(exponent, 1) - bias));
    }
  }

  static const Float8Table& of(sw_dtype dtype) {
    static const std::array tables = {Float8Table(3), Float8Table(2)};
    return tables.at(dtype - SW_F8_E4M3);
  }

  uint8_t encode(double value) const {
    if (std::isnan(value)) return 0x7F;
    const double size = std::min(std::abs(value), overflow_ == 0x7C ? 65536.0 : 448.0);
    auto code = std::lower_bound(sizes_.begin(), sizes_.end(), size) - sizes_.begin();
    const double middle = code > 0 ? (sizes_[code - 1] + sizes_[code]) / 2 : -1;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
    return (std::signbit(value) ? 0x80 : 0) | code;
  }

  double decode(uint8_t bits) const {
    const int code = bits & 0x7F;
    const double size = code < overflow_ ? sizes_[code] : code == 0x7C ? INFINITY : NAN;
    return bits >= 0x80 ? -size : size;
  }

 private:
  int overflow_;
  Values sizes_;
};

bool is_float8(sw_dtype dtype) { return dtype == SW_F8_E4M3 || dtype == SW_F8_E5M2; }

// An element type that C++ has.
template <class T>
struct Native {
  T encode(double value) const {
    if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(value);
    } else {
      // The test is not one of the sign, which the CPU could not predict.
      return value < 0x1p63 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
    }
  }
  double decode(T value) const { return static_cast<double>(value); }
};

// Calls `use` with what encodes and decodes the type, so that a loop need not ask at each element.
void with_format(sw_dtype dtype, const auto& use) {
  if (dtype == SW_F64) return use(Native<double>());
  if (dtype == SW_F32) return use(Native<float>());
  if (dtype == SW_I64) return use(Native<int64_t>());
  if (dtype == SW_I32) return use(Native<int32_t>());
  if (dtype == SW_U8 || dtype == SW_BOOL) return use(Native<uint8_t>());
  if (dtype == SW_I8) return use(Native<int8_t>());
  if (dtype == SW_I16) return use(Native<int16_t>());
  if (dtype == SW_U16) return use(Native<uint16_t>());
  if (dtype == SW_U32) return use(Native<uint32_t>());
  if (dtype == SW_U64) return use(Native<uint64_t>());
  if (is_float8(dtype)) return use(Float8Table::of(dtype));
  use(Format::of(dtype));
}

}  // namespace

size_t width_of(sw_dtype dtype) {
  return std::array{8, 4, 2, 2, 8, 4, 1, 1, 2, 2, 4, 8, 1, 1, 1}.at(dtype);
}
bool is_float(sw_dtype dtype) { return dtype <= SW_BF16 || is_float8(dtype); }

double round_to(sw_dtype dtype, double value) {
  with_format(dtype, [&](const auto& format) { value = format.decode(format.encode(value)); });
  return value;
}

Values round_to(sw_dtype dtype, Values values) {
  with_format(dtype, [&](const auto& format) {
    for (double& value : values) value = format.decode(format.encode(value));
  });
  return values;
}

Bytes encode(sw_dtype dtype, const Values& values) {
  Bytes bytes(values.size() * width_of(dtype));
  with_format(dtype, [&](const auto& format) {
    std::byte* to = bytes.data();
    for (const double value : values) {
      const auto stored = format.encode(value);
      std::memcpy(to, &stored, sizeof stored);
      to += sizeof stored;
    }
  });
  return bytes;
}

Values decode(sw_dtype dtype, const Bytes& bytes) {
  Values values(bytes.size() / width_of(dtype));
  with_format(dtype, [&](const auto& format) {
    const std::byte* from = bytes.data();
    for (double& value : values) {
      decltype(format.encode(0)) stored{};
      std::memcpy(&stored, from, sizeof stored);
      value = format.decode(stored);
      from += sizeof stored;
    }
  });
  return values;
}

Values random_values(uint64_t seed, size_t count, sw_dtype dtype, double scale) {
  std::mt19937_64 generator(seed);
  Values values(count);
  for (double& value : values) {
    value = scale * (static_cast<double>(generator() >> 11) * 0x1p-52 - 1);
  }
  return round_to(dtype, std::move(values));
}

Values operator+(Values a, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

Values operator-(Values a, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] -= b[i];
  return a;
}

double p_norm(const Values& values, double p) {
  long double total = 0;
  for (const long double value : values) {
    const long double size = std::abs(value);
    total =
        std::isinf(p) ? std::max(total, size) : total + (p == 2 ? size * size : std::pow(size, p));
  }
  return static_cast<double>(std::isinf(p) ? total : std::pow(total, 1.0L / p));
}

Values join(const std::vector<Values>& parts) {
  Values all;
  for (const Values& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

testing::AssertionResult same(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    return testing::AssertionFailure() << "value " << i << " of " << actual.size() << " is "
                                       << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult close(const Values& actual, const Values& expected, double tolerance) {
  if (actual.size() != expected.size()) return same(actual, expected);
  Values difference = actual;
  for (size_t i = 0; i < actual.size(); ++i) difference[i] -= expected[i];
  const double error = p_norm(difference, 2);
  if (error <= tolerance * p_norm(expected, 2)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << error / p_norm(expected, 2)
                                     << "; " << same(actual, expected).message();
}

}  // namespace shardwise::test
