#include "tests/support/numbers.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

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
    return bits >= 0x8000 ? -magnitude : magnitude;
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

template <class T>
void put(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
T get(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void encode_one(sw_dtype dtype, double value, std::byte* to) {
  if (dtype == SW_F64) return put(to, value);
  if (dtype == SW_F32) return put(to, static_cast<float>(value));
  if (is_float8(dtype)) return put(to, Float8Table::of(dtype).encode(value));
  if (is_float(dtype)) return put(to, Format::of(dtype).encode(value));
  const uint64_t bits = value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
  if (width_of(dtype) == 8) return put(to, bits);
  if (width_of(dtype) == 4) return put(to, static_cast<uint32_t>(bits));
  if (width_of(dtype) == 2) return put(to, static_cast<uint16_t>(bits));
  put(to, static_cast<uint8_t>(bits));
}

double decode_one(sw_dtype dtype, const std::byte* from) {
  if (dtype == SW_F64) return get<double>(from);
  if (dtype == SW_F32) return get<float>(from);
  if (dtype == SW_I64) return static_cast<double>(get<int64_t>(from));
  if (dtype == SW_I32) return get<int32_t>(from);
  if (dtype == SW_U8 || dtype == SW_BOOL) return get<uint8_t>(from);
  if (dtype == SW_I8) return get<int8_t>(from);
  if (dtype == SW_I16) return get<int16_t>(from);
  if (dtype == SW_U16) return get<uint16_t>(from);
  if (dtype == SW_U32) return get<uint32_t>(from);
  if (dtype == SW_U64) return static_cast<double>(get<uint64_t>(from));
  if (is_float8(dtype)) return Float8Table::of(dtype).decode(get<uint8_t>(from));
  return Format::of(dtype).decode(get<uint16_t>(from));
}

}  // namespace

size_t width_of(sw_dtype dtype) {
  return std::array{8, 4, 2, 2, 8, 4, 1, 1, 2, 2, 4, 8, 1, 1, 1}.at(dtype);
}
bool is_float(sw_dtype dtype) { return dtype <= SW_BF16 || is_float8(dtype); }

double round_to(sw_dtype dtype, double value) {
  std::array<std::byte, 8> stored{};
  encode_one(dtype, value, stored.data());
  return decode_one(dtype, stored.data());
}

Values round_to(sw_dtype dtype, Values values) {
  for (double& value : values) value = round_to(dtype, value);
  return values;
}

Bytes encode(sw_dtype dtype, const Values& values) {
  const size_t width = width_of(dtype);
  Bytes bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) encode_one(dtype, values[i], &bytes[i * width]);
  return bytes;
}

Values decode(sw_dtype dtype, const Bytes& bytes) {
  const size_t width = width_of(dtype);
  Values values(bytes.size() / width);
  for (size_t i = 0; i < values.size(); ++i) values[i] = decode_one(dtype, &bytes[i * width]);
  return values;
}

Values random_values(uint64_t seed, size_t count, sw_dtype dtype, double scale) {
  std::mt19937_64 generator(seed);
  Values values(count);
  for (double& value : values) {
    value = round_to(dtype, scale * (static_cast<double>(generator() >> 11) * 0x1p-52 - 1));
  }
  return values;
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
