// Values to and from the records of a codec.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/codec.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/blocks-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

// Calls visit with a codec that has scales, and with a type, as constants.
template <class Visit>
HWY_INLINE void with_constants(Codec codec, Dtype dtype, const Visit& visit) {
  with_constant(dtype, [&](auto type) SW_LAMBDA {
    using enum Codec;
    if (codec == kInt8) visit(std::integral_constant<Codec, kInt8>(), type);
    if (codec == kInt4) visit(std::integral_constant<Codec, kInt4>(), type);
    if (codec == kSquareRoot) visit(std::integral_constant<Codec, kSquareRoot>(), type);
    if (codec == kFourthRoot) visit(std::integral_constant<Codec, kFourthRoot>(), type);
  });
}

// Writes records, and can do so past the cache. A record is no whole number of cache lines, but 16
// are, so it collects that many.
template <Codec kCodec>
class RecordWriter {
 public:
  RecordWriter(const EncodedBuffer& to, Output output)
      : records_(to.data),
        collected_(output == Output::kPastCache && reinterpret_cast<uintptr_t>(to.data) % 64 == 0
                       ? to.count / kValues * kValues
                       : 0) {}

  // Returns where to write the record of the block that starts at `first`. `end` must follow.
  HWY_INLINE std::byte* begin(size_t first) {
    if (first < collected_) return record_at(lines_.data(), first % kValues, kCodec);
    return record_at(records_, first, kCodec);
  }
  HWY_INLINE void end(size_t first) {
    if (first >= collected_ || (first + kBlockSize) % kValues != 0) return;
    std::byte* to = record_at(records_, first + kBlockSize - kValues, kCodec);
    for (size_t i = 0; i < lines_.size(); i += kLanes) {
      put(hn::Load(FloatTag(), &lines_[i]), FloatTag(), to + i * sizeof(float), Output::kPastCache);
    }
  }

 private:
  static constexpr size_t kValues = 16 * kBlockSize;

  void* records_;
  // How many of the first values have their records collected.
  size_t collected_;
  alignas(64) std::array<float, 16 * record_bytes(kCodec) / sizeof(float)> lines_;
};

template <Codec kCodec, Dtype kType>
HWY_NOINLINE void encode_as(const ConstBuffer from, const EncodedBuffer to, Output output) {
  RecordWriter<kCodec> writer(to, output);
  Batch<kCodec> batch;
  const auto add = [&](size_t first, auto width) SW_LAMBDA {
    Block block = load_block(from.data, first, kType, width);
    if (is_linear(kCodec) && to.base.count > 0) {
      const Block base = load_block(to.base.data, first, kType, width);
      for_vectors([&](size_t k) SW_LAMBDA { block[k] = difference(block[k], base[k]); });
    }
    batch.add(first, block);
  };
  const auto nearest = [](size_t /*k*/) SW_LAMBDA { return splat(0.5F); };
  for_batches(
      to.count, add, [&]() SW_LAMBDA { batch.find_scales(); },
      [&](size_t first) SW_LAMBDA {
        batch.encode(first, writer.begin(first), nearest);
        writer.end(first);
      });
  finish(output);
}

template <Codec kCodec, Dtype kType>
HWY_NOINLINE void decode_as(const EncodedBuffer from, const Buffer to, Output output) {
  for_blocks(from.count, [&](size_t first, auto width) SW_LAMBDA {
    Block block = decode_block(record_at(from.data, first, kCodec), kCodec);
    if (is_linear(kCodec) && from.base.count > 0) {
      const Block base = load_block(from.base.data, first, kType, width);
      for_vectors([&](size_t k) SW_LAMBDA { block[k] = base[k] + block[k]; });
    }
    store_block(block, to.data, first, kType, width, output);
  });
  finish(output);
}

void encode_range(ConstBuffer from, const EncodedBuffer& to, Output output) {
  if (to.codec() != Codec::kCorrection) {
    return with_constants(to.codec(), from.dtype, [&](auto codec, auto type) SW_LAMBDA {
      encode_as<decltype(codec)::value, decltype(type)::value>(from, to, output);
    });
  }
  const Dtype type = to.base.dtype;
  for_blocks(to.count, [&](size_t first, auto width) SW_LAMBDA {
    const Block master = load_block(from.data, first, from.dtype, width);
    store_block(master, to.base.data, first, type, width);
    const Block weight = load_block(to.base.data, first, type, width);
    Codes codes;
    for_vectors([&](size_t k) SW_LAMBDA { codes[k] = correction_of(master[k], weight[k], type); });
    store_codes(codes, record_at(to.data, first, Codec::kCorrection), Codec::kCorrection);
  });
}

void decode_range(const EncodedBuffer& from, Buffer to, Output output) {
  if (from.codec() != Codec::kCorrection) {
    return with_constants(from.codec(), to.dtype, [&](auto codec, auto type) SW_LAMBDA {
      decode_as<decltype(codec)::value, decltype(type)::value>(from, to, output);
    });
  }
  const Dtype type = from.base.dtype;
  for_blocks(from.count, [&](size_t first, auto width) SW_LAMBDA {
    Block block = load_block(from.base.data, first, type, width);
    const Codes codes =
        load_codes(record_at(from.data, first, Codec::kCorrection), Codec::kCorrection);
    for_vectors([&](size_t k) SW_LAMBDA { block[k] = corrected(block[k], codes[k], type); });
    store_block(block, to.data, first, to.dtype, width);
  });
}

void take_writes_in_range(const WrittenWeights& w) {
  for_blocks(w.master.count, [&](size_t first, auto width) SW_LAMBDA {
    const Block weight = load_block(w.weights.data, first, w.weights.dtype, width);
    const Block known = load_block(w.known.data, first, w.known.dtype, width);
    bool is_written = false;
    for_vectors([&](size_t k)
                    SW_LAMBDA { is_written |= !hn::AllTrue(FloatTag(), weight[k] == known[k]); });
    if (!is_written) return;

    Block master = load_block(w.master.data, first, w.master.dtype, width);
    for_vectors([&](size_t k)
                    SW_LAMBDA { master[k] = choose(weight[k] == known[k], master[k], weight[k]); });
    store_block(master, w.master.data, first, w.master.dtype, width);
    if (w.correction == nullptr) return;
    std::byte* record = record_at(w.correction, first, Codec::kCorrection);
    Codes codes = load_codes(record, Codec::kCorrection);
    for_vectors([&](size_t k) SW_LAMBDA {
      codes[k] = choose(hn::RebindMask(IntTag(), weight[k] == known[k]), codes[k], ints(0));
    });
    store_codes(codes, record, Codec::kCorrection);
  });
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(encode_range);
HWY_EXPORT(decode_range);
HWY_EXPORT(take_writes_in_range);

void encode(ConstBuffer from, const EncodedBuffer& to, Output output) {
  if (to.codec() != Codec::kNone) return HWY_DYNAMIC_DISPATCH(encode_range)(from, to, output);
  sum({{{&from.data, 1}, 0, from.dtype}, to.stored(), {}, output});
}

void decode(const EncodedBuffer& from, Buffer to, Output output) {
  if (from.codec() != Codec::kNone) return HWY_DYNAMIC_DISPATCH(decode_range)(from, to, output);
  const void* values = from.data;
  sum({{{&values, 1}, 0, from.encoding.dtype}, to, {}, output});
}

void take_writes(const WrittenWeights& written) {
  HWY_DYNAMIC_DISPATCH(take_writes_in_range)(written);
}

}  // namespace shardwise::host
#endif
