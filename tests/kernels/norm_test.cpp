#include "tests/kernels/fixture.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {
namespace {

using Norm = KernelTest;
RUN_ON_EACH_DEVICE(Norm);

TEST_P(Norm, MatchesTheReferenceForEveryTypePAndAlignment) {
  for (const sw_dtype dtype : kFloatTypes) {
    for (const size_t shift : {0, 1}) {
      const std::vector<Values> values = ragged(dtype, 6, 5);
      const Tensors tensors = make(dtype, values, shift);
      for (const double p : {1.0, 2.0, HUGE_VAL, 0.5, 3.0, 7.5}) {
        const double expected = p_norm(join(values), p);
        // Other powers are taken in fp32.
        const double tolerance = p == 1 || p == 2 || std::isinf(p) ? 1e-13 : 1e-6;
        EXPECT_NEAR(norm_of(tensors, p), expected, tolerance * expected) << dtype << ", p " << p;
      }
    }
  }
}

TEST_P(Norm, NeitherOverflowsNorUnderflows) {
  for (const double unit : {7e37, 1e-30, 1e-44}) {
    const Values values = round_to(SW_F32, Values{3 * unit, 0, -4 * unit});
    const Tensors tensors = make(SW_F32, {{values[0]}, {values[1], values[2]}});
    for (const double p : {1.0, 2.0, 100.0}) {
      EXPECT_NEAR(norm_of(tensors, p) / p_norm(values, p), 1, 1e-6) << unit << ", p " << p;
    }
  }
}

TEST_P(Norm, IsNanOrInfiniteIfAnyElementIs) {
  for (const sw_dtype dtype : kFloatTypes) {
    for (const size_t at : {0, 77, 2498}) {
      Values values(2499, 1);
      values[at] = -HUGE_VAL;
      const Tensors infinite = make(dtype, {{1}, values});
      values[at] = -NAN;
      const Tensors both = make(dtype, {{INFINITY}, values, {INFINITY}});
      for (const double p : {1.0, 2.0, 3.0, HUGE_VAL}) {
        EXPECT_EQ(norm_of(infinite, p), HUGE_VAL) << dtype << ", p " << p;
        EXPECT_TRUE(std::isnan(norm_of(both, p))) << dtype << ", p " << p;
      }
    }
  }
}

TEST_P(Norm, RefusesABadPAndIntegers) {
  const Tensors tensors = make(SW_F32, {{1}});
  for (const double p : {0.0, -1.0, double{NAN}}) {
    EXPECT_TRUE(
        fails(sw_norm(tensors, p, norm.data<double>(), nullptr, stream), SW_ERROR_ARGUMENT));
  }
  EXPECT_TRUE(fails(sw_norm(tensors, 2, nullptr, nullptr, stream), SW_ERROR_ARGUMENT, {"norm"}));
  EXPECT_TRUE(fails(sw_norm(make(SW_I32, {{1}}), 2, norm.data<double>(), nullptr, stream),
                    SW_ERROR_ARGUMENT, {"f32"}));
}

TEST(HostNorm, HasTheSameBitsOnAnyNumberOfThreads) {
  const Array values(SW_DEVICE_HOST, SW_F32, random_values(7, 1'000'003));
  Values norms;
  for (const int threads : {1, 2, 5}) {
    const Tensors tensors(make_context(SW_DEVICE_HOST, threads).get(), {values});
    sw::check(sw_norm(tensors, 2, &norms.emplace_back(), nullptr, nullptr));
  }
  EXPECT_NEAR(norms[0], p_norm(values.read(), 2), 1e-10);
  EXPECT_TRUE(same(norms, Values(3, norms[0])));
}

using Clipping = KernelTest;
RUN_ON_EACH_DEVICE(Clipping);

TEST_P(Clipping, ByNormScalesEveryElement) {
  for (const sw_dtype dtype : kFloatTypes) {
    for (const size_t shift : {0, 1}) {
      const std::vector<Values> values = ragged(dtype, 8);
      const Tensors tensors = make(dtype, values, shift);
      sw::check(sw_norm(tensors, 2, norm.data<double>(), nullptr, stream));
      sw::check(sw_clip_by_norm(tensors, norm.data<double>(), 10, stream));
      stream.sync();
      Values expected = join(values);
      const double factor = round_to(SW_F32, 10 / (p_norm(expected, 2) + 1e-6));
      for (double& x : expected) x = round_to(dtype, round_to(SW_F32, x * factor));
      EXPECT_TRUE(same(join(tensors.read()), expected)) << dtype;
    }
  }
}

TEST_P(Clipping, ByNormLeavesSmallAndNonFiniteGradientsAlone) {
  for (const Values& values : {Values{0.3, 0.4}, Values{30, NAN}, Values{30, INFINITY}}) {
    const Tensors tensors = make(SW_F32, {values});
    norm_of(tensors, 2);
    sw::check(sw_clip_by_norm(tensors, norm.data<double>(), 1, stream));
    stream.sync();
    EXPECT_TRUE(same(tensors.read()[0], round_to(SW_F32, values)));
  }
}

TEST_P(Clipping, ByValueClampsAndKeepsNan) {
  for (const sw_dtype dtype : kFloatTypes) {
    std::vector<Values> values = ragged(dtype, 9);
    values.push_back({NAN, INFINITY, -INFINITY});
    const Tensors tensors = make(dtype, values);
    sw::check(sw_clip_by_value(tensors, 0.5, stream));
    stream.sync();
    reference_clip(values, clipping(0, 0.5), 2);
    EXPECT_TRUE(same(join(tensors.read()), join(values))) << dtype;
  }
}

TEST_P(Clipping, RefusesALimitThatIsNotPositive) {
  const Tensors tensors = make(SW_F32, {{1}});
  for (const double limit : {0.0, -1.0, double{NAN}}) {
    EXPECT_TRUE(fails(sw_clip_by_value(tensors, limit, stream), SW_ERROR_ARGUMENT, {"max_value"}));
    EXPECT_TRUE(fails(sw_clip_by_norm(tensors, norm.data<double>(), limit, stream),
                      SW_ERROR_ARGUMENT, {"max_norm"}));
  }
  EXPECT_TRUE(fails(sw_clip_by_norm(tensors, nullptr, 1, stream), SW_ERROR_ARGUMENT, {"norm"}));
}

}  // namespace
}  // namespace shardwise::test
