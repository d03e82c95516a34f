#include <cmath>

#include "tests/kernels/fixture.hpp"

namespace shardwise::test {
namespace {

class Flatten : public KernelTest {
 protected:
  // The tensors at their offsets, with `gap` between them.
  static Values lay_out(const Tensors& tensors, const std::vector<Values>& values, double gap) {
    Values flat(tensors.flat_count(), gap);
    for (size_t i = 0; i < values.size(); ++i) {
      std::copy(values[i].begin(), values[i].end(), flat.data() + tensors.offset(i));
    }
    return flat;
  }

  Values flatten(const Tensors& tensors, sw_dtype dtype, double scale = 1) const {
    const Array flat(device(), dtype, Values(tensors.flat_count(), 9));
    sw::check(sw_flatten(tensors, flat.data(), dtype, scale, 0, stream));
    stream.sync();
    return flat.read();
  }
};
RUN_ON_EACH_DEVICE(Flatten);

double scale_added(double from, double scale, double old, sw_dtype dtype) {
  return round_to(dtype, round_to(SW_F32, round_to(SW_F32, from * scale) + old));
}

TEST_P(Flatten, CastsScalesAndAccumulatesBetweenAllTypesAtAnyAlignment) {
  const double scale = round_to(SW_F32, 0.3);
  for (const sw_dtype from : kFloatTypes) {
    for (const sw_dtype to : kFloatTypes) {
      for (const int variant : {0, 1, 2, 3}) {
        SCOPED_TRACE(testing::Message() << from << " to " << to << ", variant " << variant);
        const bool accumulate = variant % 2 == 1;
        const size_t shift = variant / 2;
        const std::vector<Values> values = ragged(from, 1);
        const Tensors tensors = make(from, values, shift, shift);
        const Values old = random_values(2, tensors.flat_count(), to);
        const Array flat(device(), to, old, 3 * shift);
        sw::check(sw_flatten(tensors, flat.data(), to, scale, accumulate, stream));
        stream.sync();
        Values expected = lay_out(tensors, values, 0);
        for (size_t i = 0; i < old.size(); ++i) {
          expected[i] = scale_added(expected[i], scale, accumulate ? old[i] : 0, to);
        }
        ASSERT_TRUE(same(flat.read(), expected));

        sw::check(sw_unflatten(tensors, flat.data(), to, scale, accumulate, stream));
        stream.sync();
        std::vector<Values> back = values;
        for (size_t t = 0; t < back.size(); ++t) {
          const double* source = expected.data() + tensors.offset(t);
          for (double& x : back[t]) x = scale_added(*source++, scale, accumulate ? x : 0, from);
        }
        ASSERT_TRUE(same(join(tensors.read()), join(back)));
      }
    }
  }
}

TEST_P(Flatten, CopiesEveryTypeExactly) {
  for (const sw_dtype dtype : kAllTypes) {
    for (const size_t shift : {0, 1}) {
      const std::vector<Values> values = ragged(dtype, 3, 100);
      const Tensors tensors = make(dtype, values, shift);
      const Values flat = flatten(tensors, dtype);
      ASSERT_TRUE(same(flat, lay_out(tensors, values, 0))) << dtype;

      const Tensors copies = make(dtype, ragged(dtype, 4, 100), shift);
      const Array source(device(), dtype, flat);
      sw::check(sw_unflatten(copies, source.data(), dtype, 1, 0, stream));
      stream.sync();
      ASSERT_TRUE(same(join(copies.read()), join(values))) << dtype;
    }
  }
}

TEST_P(Flatten, TakesTensorsOfMixedTypes) {
  const Tensors tensors(context.get(),
                        {Array(device(), SW_BF16, {1.5, -2}), Array(device(), SW_F32, {0.25}),
                         Array(device(), SW_F16, {3, 4, 5})},
                        1);
  EXPECT_TRUE(same(flatten(tensors, SW_F32, 2), {3, -4, 0.5, 6, 8, 10}));
}

TEST_P(Flatten, WidensEverySixteenBitValueAndRoundsEveryTieToEven) {
  Bytes codes;
  for (int code = 0; code < 0x10000; ++code) {
    codes.insert(codes.end(), {static_cast<std::byte>(code), static_cast<std::byte>(code >> 8)});
  }
  for (const sw_dtype narrow : {SW_BF16, SW_F16}) {
    const Values all = decode(narrow, codes);
    ASSERT_TRUE(same(flatten(make(narrow, {all}), SW_F32), all));

    Values hard = {65519.99, 65520, -1e10, 3.4e38, 1e-45, INFINITY, -INFINITY, NAN};
    for (size_t i = 1; i < all.size(); ++i) {
      const auto tie = static_cast<float>((all[i - 1] + all[i]) / 2);
      hard.insert(hard.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    hard = round_to(SW_F32, hard);
    ASSERT_TRUE(same(flatten(make(SW_F32, {hard}, 0, 1), narrow), round_to(narrow, hard)));
  }
}

TEST_P(Flatten, KeepsANanWhosePayloadWouldRoundAway) {
  const Tensors tensors = make(SW_F32, {{0, 0}}, 0, 1);
  stream.write(tensors.arrays[0].data(), encode(SW_I32, {0x7F800001, -1}));
  EXPECT_TRUE(same(flatten(tensors, SW_BF16), {NAN, NAN}));
  EXPECT_TRUE(same(flatten(tensors, SW_F16), {NAN, NAN}));
}

TEST_P(Flatten, AlignsEachTensorAndKeepsPaddingOutOfEverything) {
  const std::vector<Values> values = {Values(3, 1), Values(8, 1), Values(5, 1)};
  const Tensors tensors = make(SW_BF16, values);
  for (size_t i = 0; i < values.size(); ++i) EXPECT_EQ(tensors.offset(i) * 2 % 16, 0);
  EXPECT_EQ(p_norm(flatten(tensors, SW_BF16), 2), 4);

  const Array poisoned(device(), SW_BF16, lay_out(tensors, values, NAN));
  sw::check(sw_unflatten(tensors, poisoned.data(), SW_BF16, 2, 0, stream));
  EXPECT_EQ(norm_of(tensors, 2), 8);
}

TEST_P(Flatten, DoesNothingForAnEmptyList) {
  const Tensors none = make(SW_F32, {});
  EXPECT_EQ(none.flat_count(), 0);
  EXPECT_EQ(sw_flatten(none, nullptr, SW_F32, 1, 0, stream), SW_OK);
  EXPECT_EQ(norm_of(none, 2), 0);
}

TEST_P(Flatten, RefusesWhatItCannotDo) {
  const Tensors integers = make(SW_I32, {{1, 2}});
  const Array flat(device(), SW_F32, Values(8));
  const auto refuses = [](sw_status status, const char* word) {
    return fails(status, SW_ERROR_ARGUMENT, {word});
  };
  EXPECT_TRUE(refuses(sw_flatten(integers, flat.data(), SW_F32, 1, 0, stream), "cast"));
  EXPECT_TRUE(refuses(sw_flatten(integers, flat.data(), SW_I32, 2, 0, stream), "scaled"));
  EXPECT_TRUE(refuses(sw_flatten(integers, nullptr, SW_I32, 1, 0, stream), "flat is NULL"));
  EXPECT_TRUE(refuses(sw_flatten(integers, flat.data<char>() + 1, SW_I32, 1, 0, stream), "align"));
  EXPECT_TRUE(refuses(sw_flatten(nullptr, flat.data(), SW_I32, 1, 0, stream), "list is NULL"));
  EXPECT_TRUE(refuses(sw_flatten(integers, flat.data(), sw_dtype(7), 1, 0, stream), "sw_dtype"));

  const auto create = [&](std::vector<sw_tensor> tensors) {
    sw_tensor_list* list = nullptr;
    return sw_tensor_list_create(context.get(), tensors.data(), tensors.size(), sizeof(sw_tensor),
                                 0, &list);
  };
  EXPECT_TRUE(refuses(create({flat.tensor(), {flat.data(7), 1, SW_F32, 0}}), "0 and 1 overlap"));
  EXPECT_TRUE(refuses(create({{flat.data(), SIZE_MAX, SW_F32, 0}}), "limit"));
  EXPECT_TRUE(refuses(create({{flat.data(), size_t{1} << 50, SW_F32, 0}}), "limit"));
  float on_stack = 0;
  if (!on_host()) {
    EXPECT_TRUE(refuses(create({{&on_stack, 1, SW_F32, 0}}), "not memory of GPU"));
  }
}

TEST(Buckets, HoldOneTypeUpToTheCapAndGiveALargeTensorItsOwn) {
  const std::vector<sw_tensor> tensors = {{nullptr, 3, SW_BF16, 0}, {nullptr, 1, SW_F32, 0},
                                          {nullptr, 1, SW_BF16, 0}, {nullptr, 8, SW_BF16, 0},
                                          {nullptr, 0, SW_BF16, 0}, {nullptr, 1, SW_F32, 0},
                                          {nullptr, 1, SW_BF16, 0}, {nullptr, 1, SW_F32, 0}};
  std::vector<size_t> buckets(tensors.size());
  size_t count = 0;
  const auto assign = [&](size_t cap) {
    return sw_assign_buckets(tensors.data(), tensors.size(), sizeof(sw_tensor), cap, buckets.data(),
                             &count);
  };
  ASSERT_EQ(assign(8), SW_OK);
  EXPECT_EQ(buckets, (std::vector<size_t>{0, 1, 0, 2, 2, 1, 3, 4}));
  EXPECT_EQ(count, 5);
  ASSERT_EQ(assign(SIZE_MAX), SW_OK);
  EXPECT_EQ(count, 2);
  EXPECT_TRUE(fails(assign(0), SW_ERROR_ARGUMENT));
}

// These are large enough for the thread pool and for stores past the cache.
TEST(HostFlatten, CastsLargeMisalignedTensorsOnSeveralThreads) {
  const sw::Context context = make_context(SW_DEVICE_HOST, 3);
  const Values values = random_values(5, (4 << 20) + 5, SW_BF16);
  const Tensors tensors(context.get(), {Array(SW_DEVICE_HOST, SW_BF16, values, 1)}, 1);
  for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
    const Array flat(SW_DEVICE_HOST, dtype, Values(values.size()), 3);
    sw::check(sw_flatten(tensors, flat.data(), dtype, 1, 0, nullptr));
    EXPECT_TRUE(same(flat.read(), values));
  }
}

}  // namespace
}  // namespace shardwise::test
