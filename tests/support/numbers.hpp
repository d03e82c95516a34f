// Values of each element type, worked out in doubles without any of the library's code.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardwise/shardwise.hpp"

namespace shardwise::test {

using Values = std::vector<double>;
using Bytes = std::vector<std::byte>;

inline constexpr std::array kFloatTypes = {SW_F32, SW_BF16, SW_F16};
inline constexpr std::array kAllTypes = {SW_F64, SW_F32, SW_F16, SW_BF16, SW_I64, SW_I32, SW_U8};
// The numbers that collectives take, and kernels do not.
inline constexpr std::array kOtherNumberTypes = {SW_I8,  SW_I16,     SW_U16,    SW_U32,
                                                 SW_U64, SW_F8_E4M3, SW_F8_E5M2};

size_t width_of(sw_dtype dtype);
bool is_float(sw_dtype dtype);

// Floats round to nearest even. Integers truncate and wrap.
double round_to(sw_dtype dtype, double value);
Values round_to(sw_dtype dtype, Values values);
Bytes encode(sw_dtype dtype, const Values& values);
Values decode(sw_dtype dtype, const Bytes& bytes);

// Uniform in [-scale, scale], and exact in `dtype`.
Values random_values(uint64_t seed, size_t count, sw_dtype dtype = SW_F32, double scale = 1);

// Element by element.
Values operator+(Values a, const Values& b);
Values operator-(Values a, const Values& b);

double p_norm(const Values& values, double p);
Values join(const std::vector<Values>& parts);

// Equal, or both NaN, at every position.
testing::AssertionResult same(const Values& actual, const Values& expected);
// The norm of the difference is at most `tolerance` times that of `expected`.
testing::AssertionResult close(const Values& actual, const Values& expected, double tolerance);

}  // namespace shardwise::test
