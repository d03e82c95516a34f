// A codec's block as vectors, and how it moves to and from values and records. Highway includes
// this once per instruction set.
#if defined(SW_KERNELS_HOST_BLOCKS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SW_KERNELS_HOST_BLOCKS_INL
#undef SW_KERNELS_HOST_BLOCKS_INL
#else
#define SW_KERNELS_HOST_BLOCKS_INL
#endif

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using ByteTag = hn::Rebind<uint8_t, FloatTag>;
using Ints = hn::Vec<IntTag>;

HWY_INLINE Ints ints(int32_t x) { return hn::Set(IntTag(), x); }
HWY_INLINE Ints as_ints(Floats x) { return hn::BitCast(IntTag(), x); }
HWY_INLINE Floats as_floats(Ints x) { return hn::BitCast(FloatTag(), x); }
HWY_INLINE Floats to_floats(Ints x) { return hn::ConvertTo(FloatTag(), x); }
HWY_INLINE Ints least(Ints a, Ints b) { return hn::Min(a, b); }
HWY_INLINE Ints greatest(Ints a, Ints b) { return hn::Max(a, b); }
HWY_INLINE Ints shift_left(Ints x, int bits) { return hn::ShiftLeftSame(x, bits); }
HWY_INLINE Ints shift_right(Ints x, int bits) { return hn::ShiftRightSame(x, bits); }
HWY_INLINE Ints choose(hn::Mask<IntTag> mask, Ints yes, Ints no) {
  return hn::IfThenElse(mask, yes, no);
}
HWY_INLINE Floats magnitude(Floats x) { return hn::Abs(x); }
HWY_INLINE Floats with_sign(Floats size, Floats sign) { return hn::CopySignToAbs(size, sign); }

// On x86 Highway's conversion also saturates, which no code needs. The minimum there gives its
// second operand for a NaN.
#if HWY_TARGET == HWY_AVX3
HWY_INLINE Ints truncated(Floats x) { return {_mm512_cvttps_epi32(x.raw)}; }
#elif HWY_TARGET == HWY_AVX2
HWY_INLINE Ints truncated(Floats x) { return {_mm256_cvttps_epi32(x.raw)}; }
#else
HWY_INLINE Ints truncated(Floats x) { return hn::ConvertTo(IntTag(), x); }
#endif

// Stores the low byte of each lane of kPacked vectors. Highway takes several shuffles for each one.
#if HWY_TARGET == HWY_AVX3
constexpr size_t kPacked = 1;
HWY_INLINE void store_low_bytes(const Ints* x, uint8_t* to) {
  hn::StoreU(hn::Vec<ByteTag>{_mm512_maskz_cvtepi32_epi8(0xFFFF, x->raw)}, ByteTag(), to);
}
#elif HWY_TARGET == HWY_AVX2
constexpr size_t kPacked = 4;
HWY_INLINE void store_low_bytes(const Ints* x, uint8_t* to) {
  const auto pair = [x](int k) SW_LAMBDA {
    return _mm256_packus_epi32((x[k] & ints(255)).raw, (x[k + 1] & ints(255)).raw);
  };
  // The packs work in each half of a register, which leaves runs of four bytes out of order.
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(0), pair(2)),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
}
#else
constexpr size_t kPacked = 1;
HWY_INLINE void store_low_bytes(const Ints* x, uint8_t* to) {
  hn::StoreU(hn::TruncateTo(ByteTag(), hn::BitCast(BitsTag(), *x)), ByteTag(), to);
}
#endif

HWY_INLINE Floats at_most(Floats x, float limit) {
  return SW_IS_X86 ? hn::Min(x, splat(limit)) : choose(x < splat(limit), x, splat(limit));
}

#define SW_ELEMENT HWY_INLINE
#include "kernels/codec_math.inl"
#undef SW_ELEMENT

constexpr size_t kVectors = kBlockSize / kLanes;
using Block = std::array<Floats, kVectors>;
using Codes = std::array<Ints, kVectors>;

template <class Step>
HWY_INLINE void for_vectors(const Step& step) {
#pragma GCC unroll 8
  for (size_t k = 0; k < kVectors; ++k) step(k);
}

// How much of a block there is: all of it, or a Partial's count of elements. The others load as
// zeros, and are not stored.
template <class Step>
HWY_INLINE void for_blocks(size_t count, const Step& step) {
  const size_t whole = count / kBlockSize * kBlockSize;
  for (size_t first = 0; first < whole; first += kBlockSize) step(first, Full());
  if (whole < count) step(whole, Partial{count - whole});
}

HWY_INLINE Full width_of_vector(Full /*block*/, size_t /*k*/) { return {}; }
HWY_INLINE Partial width_of_vector(Partial block, size_t k) {
  return {std::min(kLanes, block.count - std::min(block.count, k * kLanes))};
}

// Prefetches the lines of an array of which a loop takes `bytes` for each block.
HWY_INLINE void prefetch_block(const void* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) {
    prefetch(static_cast<const char*>(from) + line, FullWithPrefetch());
  }
}

template <class Width>
HWY_INLINE Block load_block(const void* data, size_t first, Dtype dtype, Width width) {
  prefetch_block(element(data, first, dtype), kBlockSize * size_of(dtype));
  Block block;
  for_vectors([&](size_t k) SW_LAMBDA {
    block[k] = load(element(data, first + k * kLanes, dtype), dtype, width_of_vector(width, k));
  });
  return block;
}

template <class Width>
HWY_INLINE void store_block(const Block& block, void* data, size_t first, Dtype dtype, Width width,
                            Output output = Output::kToCache) {
  for_vectors([&](size_t k) SW_LAMBDA {
    store(block[k], element(data, first + k * kLanes, dtype), dtype, width_of_vector(width, k),
          output);
  });
}

HWY_INLINE Codes load_codes(const std::byte* record, Codec codec) {
  prefetch_block(record, record_bytes(codec));
  const auto bytes = [record]<class Byte>(Byte /*type*/, size_t k) SW_LAMBDA {
    const auto* from = reinterpret_cast<const Byte*>(record) + k * kLanes;
    return hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<Byte, IntTag>(), from));
  };
  Codes codes;
  for_vectors([&](size_t k) SW_LAMBDA {
    if (codec != Codec::kInt4) {
      codes[k] = codec == Codec::kFourthRoot ? bytes(uint8_t{}, k) : bytes(int8_t{}, k);
    } else if (k < kVectors / 2) {
      codes[k] = hn::ShiftRight<28>(hn::ShiftLeft<28>(bytes(int8_t{}, k)));
    } else {
      codes[k] = hn::ShiftRight<4>(bytes(int8_t{}, k - kVectors / 2));
    }
  });
  return codes;
}

HWY_INLINE void store_codes(Codes codes, std::byte* record, Codec codec) {
  for_vectors([&](size_t k) SW_LAMBDA {
    if (codec != Codec::kInt4 || k >= kVectors / 2) return;
    codes[k] = (codes[k] & ints(15)) | hn::ShiftLeft<4>(codes[k + kVectors / 2]);
  });
  for_vectors([&](size_t k) SW_LAMBDA {
    if (k % kPacked != 0 || k * kLanes >= code_bytes(codec)) return;
    store_low_bytes(&codes[k], reinterpret_cast<uint8_t*>(record) + k * kLanes);
  });
}

HWY_INLINE Block decode_block(const std::byte* record, Codec codec) {
  const Codes codes = load_codes(record, codec);
  float scale = 0;
  std::memcpy(&scale, record + code_bytes(codec), sizeof scale);
  Block block;
  for_vectors([&](size_t k) SW_LAMBDA { block[k] = value_of(codec, codes[k], splat(scale)); });
  return block;
}

// Lane i of the result is the greatest lane of vector i.
template <size_t kCount, class Vector>
HWY_INLINE Vector greatest_lanes(const Vector* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const auto low = greatest_lanes<kCount / 2>(vectors);
    const auto high = greatest_lanes<kCount / 2>(vectors + kCount / 2);
    return greatest(ConcatEven(IntTag(), high, low), ConcatOdd(IntTag(), high, low));
  }
}

HWY_INLINE size_t slot_of(size_t first) { return first / kBlockSize % kLanes; }

// Blocks that wait to be encoded. It has one for each lane, so that a few vector instructions find
// all their scales. Block by block, that would take as long as the rest of encoding.
template <Codec kCodec>
class Batch {
 public:
  HWY_INLINE Batch() { largest_.fill(ints(0)); }

  // `first` is the index of a block's first element.
  HWY_INLINE void add(size_t first, const Block& values) {
    const size_t slot = slot_of(first);
    Ints largest = magnitude_bits(values[0]);
    for_vectors([&](size_t k) SW_LAMBDA {
      if (k > 0) largest = greatest(largest, magnitude_bits(values[k]));
      blocks_[slot][k] = before_scaling(kCodec, values[k]);
    });
    largest_[slot] = largest;
  }

  HWY_INLINE void find_scales() {
    const BlockScale all = scale_for(kCodec, greatest_lanes<kLanes>(largest_.data()));
    hn::StoreU(all.scale, FloatTag(), scales_.data());
    hn::StoreU(all.factor, FloatTag(), factors_.data());
    hn::StoreU(all.keep, IntTag(), keeps_.data());
  }

  // dither(k) gives that of vector k.
  template <class Dither>
  HWY_INLINE void encode(size_t first, std::byte* record, const Dither& dither) const {
    const size_t slot = slot_of(first);
    const BlockScale scale{splat(scales_[slot]), splat(factors_[slot]), ints(keeps_[slot])};
    Codes codes;
    for_vectors([&](size_t k)
                    SW_LAMBDA { codes[k] = code_of(kCodec, blocks_[slot][k], scale, dither(k)); });
    store_codes(codes, record, kCodec);
    std::memcpy(record + code_bytes(kCodec), &scales_[slot], sizeof(float));
  }

 private:
  std::array<Block, kLanes> blocks_;
  std::array<Ints, kLanes> largest_;
  std::array<float, kLanes> scales_{};
  std::array<float, kLanes> factors_{};
  std::array<int32_t, kLanes> keeps_{};
};

// Passes `count` elements through batches, with add(first, width), find_scales() and encode(first).
// Each block takes the slot of one that has just been encoded, so loads and stores flow evenly.
template <class Add, class FindScales, class Encode>
HWY_INLINE void for_batches(size_t count, const Add& add, const FindScales& find_scales,
                            const Encode& encode) {
  constexpr size_t kBatch = kLanes * kBlockSize;
  for (size_t first = 0; first < round_up(count, kBlockSize) + kBatch; first += kBlockSize) {
    if (first >= kBatch) {
      if (first % kBatch == 0) find_scales();
      encode(first - kBatch);
    }
    if (HWY_LIKELY(first + kBlockSize <= count)) {
      add(first, Full());
    } else if (first < count) {
      add(first, Partial{count - first});
    }
  }
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
