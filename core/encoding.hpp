// How the values of a tensor are stored or sent: plainly, or in fewer bits.
//
// A codec cuts the values into *blocks* of 64, and stores a *record* for each: a *code* for every
// value, and then the block's *scale* as an fp32. The scale is the block's largest magnitude. A
// last block that is not full has codes of zero for the rest. kernels/codec_math.inl has the
// arithmetic.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

constexpr size_t kBlockSize = 64;

// The first five have the values of sw_codec.
enum class Codec : uint8_t {
  kNone,
  // Linear, for gradients and weights between machines. Byte i of a record of kInt4 has the code of
  // value i in its low half, and that of value i + 32 in its high half.
  kInt8,
  kInt4,
  // Companded, chiefly for the moments: the code is linear in a root of the value.
  kSquareRoot,
  kFourthRoot,
  // A signed byte that extends a 16-bit weight by 8 bits of mantissa. It has no scale.
  kCorrection
};

inline const char* name_of(Codec codec) {
  constexpr std::array kNames = {"none", "int8", "int4", "sqrt8", "fourth_root8", "correction"};
  return kNames.at(static_cast<size_t>(codec));
}

SW_HOST_DEVICE constexpr bool is_linear(Codec codec) {
  return codec == Codec::kInt8 || codec == Codec::kInt4;
}
// The bytes of a record's codes, and of all of it.
SW_HOST_DEVICE constexpr size_t code_bytes(Codec codec) {
  return codec == Codec::kInt4 ? kBlockSize / 2 : kBlockSize;
}
SW_HOST_DEVICE constexpr size_t record_bytes(Codec codec) {
  return code_bytes(codec) + (codec == Codec::kCorrection ? 0 : sizeof(float));
}
// The record of the block that has value `index`.
SW_HOST_DEVICE inline std::byte* record_at(const void* records, size_t index, Codec codec) {
  return element(records, index / kBlockSize * record_bytes(codec), Dtype::kU8);
}

struct Encoding {
  // The type of the values, unless there is a codec.
  Dtype dtype = Dtype::kF32;
  Codec codec = Codec::kNone;

  static Encoding of(Codec codec) { return {.codec = codec}; }
  bool operator==(const Encoding&) const = default;

  // The size and type of a buffer that holds so many values.
  SW_HOST_DEVICE Buffer buffer_for(size_t values) const {
    if (codec == Codec::kNone) return {nullptr, values, dtype};
    return {nullptr, divide_up(values, kBlockSize) * record_bytes(codec), Dtype::kU8};
  }
};

// A view of `count` values in some encoding, which it does not own.
struct EncodedBuffer {
  void* data = nullptr;
  size_t count = 0;
  Encoding encoding = {};
  // What the codes are relative to: the 16-bit weights of kCorrection. A linear codec may have it
  // too, and then holds the differences from it.
  Buffer base = {};

  static EncodedBuffer plain(Buffer values) { return {values.data, values.count, {values.dtype}}; }

  SW_HOST_DEVICE Codec codec() const { return encoding.codec; }
  // The memory behind `data`.
  Buffer stored() const {
    Buffer buffer = encoding.buffer_for(count);
    buffer.data = data;
    return buffer;
  }
  // With a codec, `first` is the start of a block unless the slice is empty.
  SW_HOST_DEVICE EncodedBuffer slice(size_t first, size_t length) const {
    return {element(data, encoding.buffer_for(first).bytes(), Dtype::kU8), length, encoding,
            base.count > 0 ? base.slice(first, length) : base};
  }
};

// Several arrays of records in one codec, one after another, which it does not own.
struct EncodedRows {
  std::byte* data = nullptr;
  size_t rows = 0;
  size_t row_bytes = 0;
  Codec codec = Codec::kNone;

  // The shape of so many rows of `count` values each.
  static EncodedRows shaped(size_t rows, size_t count, Codec codec) {
    return {nullptr, rows, Encoding::of(codec).buffer_for(count).bytes(), codec};
  }
  size_t bytes() const { return rows * row_bytes; }
  // The rows from value `first` on, which is the start of a block.
  SW_HOST_DEVICE EncodedRows from(size_t first) const {
    return {rows > 0 ? record_at(data, first, codec) : data, rows, row_bytes, codec};
  }
  // The first `count` values of a row.
  SW_HOST_DEVICE EncodedBuffer row(size_t index, size_t count) const {
    return {data + index * row_bytes, count, {Dtype::kF32, codec}};
  }
};

}  // namespace shardwise
