// The optimizers on 8-bit state. Each block is decoded, stepped in fp32 and encoded in one pass.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/encoded_update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/blocks-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

// Steps one range, whose parameters have the type kType.
template <Rule kRule, Dtype kType>
class EncodedUpdate {
 public:
  EncodedUpdate(const UpdateRange& range, const EncodedState& state, size_t block)
      : range_(range), state_(state), seed_(range.coefficients.seed + block) {
    const Ints golden = hn::Iota(IntTag(), 0) * ints(kGoldenStep);
    for_vectors([&](size_t k) SW_LAMBDA {
      golden_[k] = golden + ints(static_cast<int32_t>(k * kLanes) * kGoldenStep);
    });
  }

  HWY_INLINE void run() {
    for_batches(
        range_.params.count, [&](size_t first, auto width) SW_LAMBDA { step(first, width); },
        [&]() SW_LAMBDA {
          if (kHas1) moments1_.find_scales();
          if (kHas2) moments2_.find_scales();
        },
        [&](size_t first) SW_LAMBDA { store(first); });
    finish(range_.output);
  }

 private:
  static constexpr bool kHas1 = kRule != Rule::kSgd;
  static constexpr bool kHas2 = kRule == Rule::kAdam;
  static constexpr bool kIsCorrected = kType != Dtype::kF32;
  static constexpr Dtype kGradType = kIsCorrected ? Dtype::kBF16 : Dtype::kF32;
  static constexpr Codec kCodec1 = Codec::kSquareRoot;
  static constexpr Codec kCodec2 = Codec::kFourthRoot;

  HWY_INLINE Ints drawn(size_t first, size_t k) const {
    return draw(seed_ + first / kBlockSize, golden_[k]);
  }

  template <class Width>
  HWY_INLINE void step(size_t first, Width width) {
    Block weight = load_block(range_.params.data, first, kType, width);
    const Block gradient = load_block(state_.grads.data, first, kGradType, width);
    Block moment1 =
        kHas1 ? decode_block(record_at(state_.moment1, first, kCodec1), kCodec1) : Block{};
    Block moment2 =
        kHas2 ? decode_block(record_at(state_.moment2, first, kCodec2), kCodec2) : Block{};
    if (kIsCorrected) {
      const Codes codes =
          load_codes(record_at(state_.correction, first, Codec::kCorrection), Codec::kCorrection);
      for_vectors([&](size_t k) SW_LAMBDA { weight[k] = corrected(weight[k], codes[k], kType); });
    }
    for_vectors([&](size_t k) SW_LAMBDA {
      update_element(kRule, range_.coefficients, gradient[k], weight[k], moment1[k], moment2[k]);
    });
    masters_[slot_of(first)] = weight;
    if (kHas1) moments1_.add(first, moment1);
    if (kHas2) moments2_.add(first, moment2);
  }

  // The master waits with the moments, since two short chains of instructions overlap better than
  // one long one.
  HWY_INLINE void store(size_t first) const {
    const auto dither = [&](size_t k) SW_LAMBDA { return dither_of(drawn(first, k)); };
    if (kHas1) moments1_.encode(first, record_at(state_.moment1, first, kCodec1), dither);
    if (kHas2) moments2_.encode(first, record_at(state_.moment2, first, kCodec2), dither);
    Block weight = masters_[slot_of(first)];
    if (kIsCorrected) {
      Codes codes;
      for_vectors([&](size_t k) SW_LAMBDA {
        const CorrectedWeight split = split_master(weight[k], drawn(first, k), kType);
        weight[k] = split.weight;
        codes[k] = split.correction;
      });
      store_codes(codes, record_at(state_.correction, first, Codec::kCorrection),
                  Codec::kCorrection);
    }
    store_weights(weight, range_.params.data, first, Output::kToCache);
    for (size_t k = 0; k < range_.copies.bases.size(); ++k) {
      store_weights(weight, range_.copies.at(k, 0), first, range_.output);
    }
  }

  // The weights have values of their type already, so bf16 needs no rounding.
  HWY_INLINE void store_weights(const Block& weight, void* to, size_t first, Output output) const {
    if (const size_t left = range_.params.count - first; HWY_UNLIKELY(left < kBlockSize)) {
      return store_block(weight, to, first, kType, Partial{left});
    }
    if (kType != Dtype::kBF16) return store_block(weight, to, first, kType, Full(), output);
    for_vectors([&](size_t k) SW_LAMBDA {
      put(high_halves(as_bits(weight[k])), HalfTag(), element(to, first + k * kLanes, kType),
          output);
    });
  }

  const UpdateRange range_;
  const EncodedState state_;
  const uint32_t seed_;
  // Each element's multiple of kGoldenStep.
  Codes golden_;
  std::array<Block, kLanes> masters_;
  Batch<kCodec1> moments1_;
  Batch<kCodec2> moments2_;
};

template <Rule kRule, Dtype kType>
HWY_NOINLINE void update_as(const UpdateRange& range, const EncodedState& state, size_t block) {
  EncodedUpdate<kRule, kType>(range, state, block).run();
}

void update_encoded_range(const UpdateRange& range, const EncodedState& state, size_t block) {
  const Rule rule = range.coefficients.rule;
  with_constant(range.params.dtype, [&](auto type) SW_LAMBDA {
    constexpr Dtype kType = decltype(type)::value;
    if (rule == Rule::kAdam) update_as<Rule::kAdam, kType>(range, state, block);
    if (rule == Rule::kMomentum) update_as<Rule::kMomentum, kType>(range, state, block);
    if (rule == Rule::kSgd) update_as<Rule::kSgd, kType>(range, state, block);
  });
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(update_encoded_range);

void update(const UpdateRange& range, const EncodedState& state, size_t block) {
  if (range.coefficients.rule == Rule::kPublish) return update(range);
  HWY_DYNAMIC_DISPATCH(update_encoded_range)(range, state, block);
}

}  // namespace shardwise::host
#endif
