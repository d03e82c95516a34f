// The arithmetic of the codecs in core/encoding.hpp, written once for every device.
//
// Like element_math.inl it is included inside a namespace, in which Floats and Ints are scalars on
// CUDA and vectors on the host. That namespace also provides ints(int), as_ints, as_floats,
// truncated, to_floats, least, greatest, shift_left, shift_right, magnitude, with_sign and
// at_most(Floats, limit), which gives the limit for a NaN.
//
// Encoding what was decoded gives the same record again, since a block's largest value has the top
// code, and that decodes to exactly the scale. So state survives a checkpoint in fp32 bit for bit.

constexpr int32_t kInfinityBits = 0x7F800000;
constexpr int32_t kNanBits = 0x7FC00000;
// The least scale is 2^-90, so that no factor overflows and no code stands for a subnormal.
constexpr int32_t kLeastScaleBits = (127 - 90) << 23;

SW_ELEMENT constexpr float top_code(Codec codec) {
  return codec == Codec::kInt4 ? 7 : codec == Codec::kFourthRoot ? 255 : 127;
}
static_assert(7 * (1.0F / 7) == 1 && 127 * (1.0F / 127) == 1 && 255 * (1.0F / 255) == 1);

// Compared as integers, magnitudes keep their order and a NaN is the largest.
SW_ELEMENT Ints magnitude_bits(Floats x) { return as_ints(x) & ints(INT32_MAX); }

// What the codes of one block are made with.
struct BlockScale {
  Floats scale;
  Floats factor;
  // All ones, or zero if the block's codes must be.
  Ints keep;
};

// A NaN or an infinity makes the scale NaN, and so the whole block, which then skips the step. But
// Adam's second moment can overflow from finite gradients, and only saturates.
SW_ELEMENT BlockScale scale_for(Codec codec, Ints largest_bits) {
  const auto is_lost = ints(kInfinityBits - (codec == Codec::kFourthRoot ? 0 : 1)) < largest_bits;
  const Ints bounded =
      greatest(least(largest_bits, ints(kInfinityBits - 1)), ints(kLeastScaleBits));
  const float top = top_code(codec);
  const Floats divisor =
      codec == Codec::kFourthRoot ? square_root(as_floats(bounded)) : as_floats(bounded);
  return {as_floats(choose(is_lost, ints(kNanBits), bounded)),
          splat(is_linear(codec) ? top : top * top) / divisor, choose(is_lost, ints(0), ints(-1))};
}

// The part of encoding that needs no scale. Adam's update has taken the same root already.
SW_ELEMENT Floats before_scaling(Codec codec, Floats value) {
  return codec == Codec::kFourthRoot ? square_root(value) : value;
}

// Returns an integer whose low bits are the code of a result of `before_scaling`. A linear codec
// rounds to the nearest. The others add `dither` and round toward zero, so 0.5 gives the nearest.
SW_ELEMENT Ints code_of(Codec codec, Floats x, const BlockScale& block, Floats dither) {
  // Adding this leaves the nearest integer in the low bits of the mantissa.
  if (is_linear(codec)) return as_ints(x * block.factor + splat(0x1.8p23F)) & block.keep;
  const Floats square = (codec == Codec::kFourthRoot ? x : magnitude(x)) * block.factor;
  if (codec == Codec::kSquareRoot) {
    // Below code 1 the chance must be linear in the value, or tiny moments would grow on average.
    const Floats ideal = as_floats(least(as_ints(square_root(square)), as_ints(square)));
    return truncated(with_sign(at_most(ideal + dither, top_code(codec)), x)) & block.keep;
  }
  const Floats code = at_most(square_root(square) + dither, top_code(codec));
  // Adam divides by the second moment, so one that is above zero stays so.
  return greatest(truncated(code), least(as_ints(x), ints(1))) & block.keep;
}

SW_ELEMENT Floats value_of(Codec codec, Ints code, Floats scale) {
  const Floats part = to_floats(code) * splat(1 / top_code(codec));
  if (is_linear(codec)) return part * scale;
  if (codec == Codec::kSquareRoot) return part * magnitude(part) * scale;
  return (part * part) * (part * part) * scale;
}

// An infinity that has not changed has a difference of zero.
SW_ELEMENT Floats difference(Floats value, Floats base) {
  return choose(value == base, splat(0), value - base);
}

// Random rounding. An update often changes a value by less than its code's step: Adam's second
// moment decays by 0.1%, and a fine-tune's learning rate is below the step of a weight near 1.
// Rounding to the nearest would lose those changes every time.
//
// Each block of each step has a hash of its own, and its elements add multiples of the golden ratio
// to that. So an element's draws, which have 23 bits, are uniform and unrelated from step to step.
SW_ELEMENT Ints draw(uint32_t block_seed, Ints multiple_of_golden) {
  uint32_t hash = (block_seed ^ block_seed >> 16) * 0x85EBCA6BU;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35U;
  return ints(static_cast<int32_t>(hash >> 9)) + multiple_of_golden;
}
constexpr int32_t kGoldenStep = 0x4F1BBD;

// It stays 1/1024 away from 0 and 1, so that a value which has a code exactly keeps it.
SW_ELEMENT Floats dither_of(Ints drawn) {
  return as_floats((drawn & ints(0x7FC000)) | ints(0x3F802000)) - splat(1);
}

// Corrections. As fp32, the bits of two neighbouring bf16 values differ by 2^16, and those of fp16
// values by 2^13. A correction counts 256ths of that, away from zero. For fp16's subnormals this
// holds once they are *lifted* by the least normal value.
SW_ELEMENT constexpr int correction_shift(Dtype dtype) { return dtype == Dtype::kBF16 ? 8 : 5; }

class Lift {
 public:
  // For a master with these bits of magnitude.
  SW_ELEMENT Lift(Ints master, Dtype dtype)
      : is_f16_(dtype == Dtype::kF16),
        amount_(as_floats(choose(master < ints(kLeastNormal), ints(kLeastNormal), ints(0)))) {}

  SW_ELEMENT Ints up(Ints size) const {
    return is_f16_ ? as_ints(as_floats(size) + amount_) : size;
  }
  SW_ELEMENT Floats down(Ints size) const {
    return is_f16_ ? as_floats(size) - amount_ : as_floats(size);
  }

 private:
  static constexpr int32_t kLeastNormal = (127 - 14) << 23;

  bool is_f16_;
  Floats amount_;
};

// Returns `offset`, or 0 for a weight that is zero, infinite or NaN, which is its own master.
SW_ELEMENT Ints if_correctable(Floats weight, Ints offset) {
  const Ints size = magnitude_bits(weight);
  return choose(ints(0) < size, choose(size < ints(kInfinityBits), offset, ints(0)), ints(0));
}

// Returns the master. It always rounds to `weight`, since -128 stops just short of the tie.
SW_ELEMENT Floats corrected(Floats weight, Ints correction, Dtype dtype) {
  const int shift = correction_shift(dtype);
  const Ints offset =
      if_correctable(weight, greatest(shift_left(correction, shift), ints(1 - (128 << shift))));
  const Lift lift(magnitude_bits(weight) + offset, dtype);
  return with_sign(lift.down(lift.up(magnitude_bits(weight)) + offset), weight);
}

// Returns the nearest correction of `weight`, which is `master` rounded to its type.
SW_ELEMENT Ints correction_of(Floats master, Floats weight, Dtype dtype) {
  const int shift = correction_shift(dtype);
  const Lift lift(magnitude_bits(master), dtype);
  const Ints offset =
      if_correctable(weight, lift.up(magnitude_bits(master)) - lift.up(magnitude_bits(weight)));
  return least(shift_right(offset + ints(1 << (shift - 1)), shift), ints(127));
}

struct CorrectedWeight {
  // It has a value of the 16-bit type.
  Floats weight;
  Ints correction;
};

// Rounds a master at random to one of the two nearest pairs of a weight and a correction.
SW_ELEMENT CorrectedWeight split_master(Floats master, Ints drawn, Dtype dtype) {
  const int shift = correction_shift(dtype);
  const Ints dither = shift_right(drawn & ints(0x7FFFFF), 23 - shift);
  const Lift lift(magnitude_bits(master), dtype);
  const Ints size =
      least(lift.up(magnitude_bits(master)), ints(kNanBits)) + (dither + ints(128 << shift));
  return {with_sign(lift.down(size & ints(-(256 << shift))), master),
          (shift_right(size, shift) & ints(255)) - ints(128)};
}
