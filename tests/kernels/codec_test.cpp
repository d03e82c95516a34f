// The codecs against their definition, and each device against the host.
#include "kernels/kernels.hpp"
#include "tests/kernels/fixture.hpp"
#include "tests/support/codecs.hpp"

namespace shardwise::test {
namespace {

Values as_values(const Bytes& bytes) { return decode(SW_U8, bytes); }

// `shift` takes the values off their alignment.
Bytes encoded(sw_device device, sw_codec codec, sw_dtype dtype, const Values& values,
              size_t shift = 0) {
  size_t bytes = 0;
  sw::check(sw_encoded_bytes(codec, values.size(), &bytes));
  const Array from(device, dtype, values, shift);
  const Array records(device, SW_U8, Values(bytes, 99));
  const TestStream stream(device);
  sw::check(sw_encode(make_context(device).get(), from.data(), values.size(), dtype, codec,
                      records.data(), stream));
  stream.sync();
  return records.bytes();
}

Values decoded(sw_device device, sw_codec codec, sw_dtype dtype, const Bytes& bytes, size_t count,
               size_t shift = 0) {
  const Array records(device, SW_U8, as_values(bytes));
  const Array to(device, dtype, Values(count, 99), shift);
  const TestStream stream(device);
  sw::check(sw_decode(make_context(device).get(), to.data(), count, dtype, codec, records.data(),
                      stream));
  stream.sync();
  return to.read();
}

// Blocks of zeros, of subnormals, with one huge value, with each infinity, with a NaN and of all
// sizes, and then a part of one.
Values hard_values(sw_dtype dtype) {
  const double tiny = dtype == SW_F16 ? 0x1p-20 : 0x1p-130;
  const double huge = dtype == SW_F16 ? 65504 : 0x1.FEp127;
  std::vector<Values> blocks = {Values(64), random_values(1, 64, dtype, tiny)};
  for (const double odd : {huge, -huge, HUGE_VAL, -HUGE_VAL, std::nan("")}) {
    blocks.push_back(random_values(blocks.size(), 64, dtype));
    blocks.back()[blocks.size() * 9 % 64] = odd;
  }
  for (int exponent = -100; exponent < (dtype == SW_F16 ? 15 : 127); exponent += 9) {
    blocks.push_back(random_values(blocks.size(), 64, dtype, std::ldexp(1, exponent)));
  }
  blocks.push_back(random_values(2, 37, dtype));
  return join(blocks);
}

class Codecs : public KernelTest {
 protected:
  static void expect_definition(sw_codec codec, sw_dtype dtype, Values values, size_t shift) {
    SCOPED_TRACE(testing::Message()
                 << "codec " << codec << ", type " << dtype << ", " << values.size() << " values");
    for (double& value : values) value = codec == SW_CODEC_FOURTH_ROOT ? std::abs(value) : value;
    const ReferenceCodec reference(codec);
    const Bytes records = encoded(device(), codec, dtype, values, shift);
    ASSERT_EQ(records.size(), (values.size() + 63) / 64 * reference.record_bytes());
    const Values back = decoded(device(), codec, SW_F32, records, values.size(), shift);
    for (size_t i = 0; i < values.size(); ++i) {
      const double scale = reference.scale(values, i);
      const int code = reference.stored_code(records, i);
      ASSERT_TRUE(same({reference.stored_scale(records, i)}, {scale})) << i;
      ASSERT_NEAR(code, reference.ideal_code(values[i], scale), 0.5001) << i;
      const double value = reference.value(code, scale);
      ASSERT_TRUE(std::isnan(value) ? same({back[i]}, {value}) : close({back[i]}, {value}, 1e-6))
          << i;
    }
    for (size_t i = values.size(); i % 64 != 0; ++i)
      ASSERT_EQ(reference.stored_code(records, i), 0);

    EXPECT_TRUE(same(decoded(device(), codec, dtype, records, values.size(), shift),
                     round_to(dtype, back)));
    EXPECT_EQ(encoded(device(), codec, SW_F32, back), records) << "encoding what was decoded";
    if (on_host()) return;
    EXPECT_EQ(encoded(SW_DEVICE_HOST, codec, dtype, values), records);
    EXPECT_TRUE(same(decoded(SW_DEVICE_HOST, codec, SW_F32, records, values.size()), back));
  }

  // Returns the weights and the master that come back.
  static std::pair<Values, Values> through_correction(sw_device device, sw_dtype dtype,
                                                      const Values& masters) {
    const auto kernels =
        open_kernels({.kind = device == SW_DEVICE_HOST ? DeviceKind::kHost : DeviceKind::kCuda});
    const size_t count = masters.size();
    const Array wide(device, SW_F32, masters);
    const Array weights(device, dtype, Values(count));
    const Array records(device, SW_U8, Values(round_up(count, 64)));
    const EncodedBuffer stored{records.data(),
                               count,
                               Encoding::of(Codec::kCorrection),
                               {weights.data(), count, static_cast<Dtype>(dtype)}};
    kernels->encode({wide.data(), count, Dtype::kF32}, stored, {});
    kernels->decode(stored, {wide.data(), count, Dtype::kF32}, {});
    TestStream(device, false).sync();
    return {weights.read(), wide.read()};
  }
};
RUN_ON_EACH_DEVICE(Codecs);

TEST_P(Codecs, FollowTheirDefinitionOnHardValues) {
  for (const sw_codec codec : kCodecs) {
    for (const sw_dtype dtype : kFloatTypes) expect_definition(codec, dtype, hard_values(dtype), 0);
  }
}

TEST_P(Codecs, FollowItAtRaggedEndsAndAnyAlignment) {
  for (const sw_codec codec : kCodecs) {
    for (size_t turn = 0; const size_t count : kRaggedCounts) {
      const sw_dtype dtype = kFloatTypes[(++turn + codec) % 3];
      expect_definition(codec, dtype, random_values(turn, count, dtype), turn % 2);
    }
  }
}

TEST_P(Codecs, ACorrectionAddsEightBitsAndLeavesTheWeightsAsTheyRound) {
  for (const sw_dtype dtype : {SW_BF16, SW_F16}) {
    Values masters = join({hard_values(SW_F32), random_values(3, 20000, SW_F32, 1e-4)});
    // Round the ties on either side of a power of two, and of a value with an odd mantissa.
    const double step = correction_step(dtype, 1);
    for (int half_steps = -600; half_steps < 1100; ++half_steps) {
      masters.push_back(round_to(SW_F32, -1 - half_steps * step / 2));
    }
    const auto [weights, back] = through_correction(device(), dtype, masters);
    EXPECT_TRUE(same(weights, round_to(dtype, masters)));
    EXPECT_TRUE(same(weights, round_to(dtype, back)));
    for (size_t i = 0; i < masters.size(); ++i) {
      if (weights[i] == 0 || !std::isfinite(weights[i])) {
        ASSERT_TRUE(same({back[i]}, {weights[i]}));
        continue;
      }
      // The last half step before a tie has no code of its own.
      const double own_step = correction_step(dtype, masters[i]);
      const bool is_last = std::abs(masters[i]) - std::abs(weights[i]) > 127 * own_step;
      ASSERT_NEAR(back[i], masters[i], (is_last ? 1 : 0.54) * own_step) << i;
    }
    EXPECT_TRUE(same(through_correction(device(), dtype, back).second, back));
    EXPECT_TRUE(same(through_correction(SW_DEVICE_HOST, dtype, masters).second, back));
  }
}

TEST_P(Codecs, RefuseWhatTheyCannotEncode) {
  const Array values(device(), SW_F32, Values(64));
  const Array records(device(), SW_U8, Values(80));
  const auto encode = [&](sw_dtype dtype, sw_codec codec, void* to) {
    return sw_encode(context.get(), values.data(), 32, dtype, codec, to, stream);
  };
  EXPECT_TRUE(fails(encode(SW_I32, SW_CODEC_INT8, records.data()), SW_ERROR_ARGUMENT, {"i32"}));
  EXPECT_TRUE(fails(encode(SW_F32, SW_CODEC_NONE, records.data()), SW_ERROR_ARGUMENT, {"NONE"}));
  EXPECT_TRUE(
      fails(encode(SW_F32, SW_CODEC_INT8, records.data(2)), SW_ERROR_ARGUMENT, {"aligned"}));
  EXPECT_TRUE(fails(encode(SW_F32, SW_CODEC_INT8, values.data(4)), SW_ERROR_ARGUMENT, {"overlap"}));
}

}  // namespace
}  // namespace shardwise::test
