// The kernels that encode values for a reduction by NCCL, and decode its result.
#include "comm/nccl/reduce_format.hpp"

#include "kernels/accumulator.hpp"
#include "kernels/cuda/packs.cuh"

namespace shardwise::nccl {
namespace {

using namespace shardwise::cuda;

struct RecodeArgs {
  ReduceFormat format;
  const void* from;
  void* to;
  // The pieces of one row.
  Pieces pieces;
  size_t rows;
  size_t from_stride;
  int divisor;
  // The scale again, so that the kernel for floats needs no fp64.
  bool is_scaled = format.scale != 1;
  float narrow_scale = static_cast<float>(format.scale);
};

// This warp's piece of one row, as indices of values in the input and in the output.
struct RowPiece {
  size_t from;
  size_t to;
  size_t count;
};

SW_ELEMENT RowPiece own_row_piece(const RecodeArgs& args) {
  const size_t row = warp_index() / args.pieces.count();
  if (row >= args.rows) return {};
  const Piece piece = args.pieces.at(warp_index() % args.pieces.count());
  return {row * args.from_stride + piece.first, row * args.pieces.elements + piece.first,
          piece.count};
}

// Converts to or from fp32, which is how 16-bit gradients are reduced.
template <bool kEncodes>
SW_KERNEL(recode_floats_kernel, RecodeArgs, 4) {
  const RowPiece part = own_row_piece(args);
  const Dtype from_type = kEncodes ? args.format.original : Dtype::kF32;
  const Dtype to_type = kEncodes ? Dtype::kF32 : args.format.original;
  const ConstBuffer from{element(args.from, part.from, from_type), part.count, from_type};
  const Buffer to{element(args.to, part.to, to_type), part.count, to_type};
  walk<4>(
      part.count, aligned(from.data, to.data), [&](auto at) { return fetch(from, at); },
      [&](auto at, const auto& raw) {
        auto pack = decode(raw);
        if (!kEncodes && args.divisor != 1) {
          for (float& x : pack.values) x /= static_cast<float>(args.divisor);
        }
        if (!kEncodes && args.is_scaled) {
          for (float& x : pack.values) x *= args.narrow_scale;
        }
        store(pack, to, at);
      });
}

// Maps the bits of a double to an integer of the same order, and back.
SW_ELEMENT int64_t ordered(int64_t bits) { return bits < 0 ? bits ^ INT64_MAX : bits; }

template <class T>
SW_ELEMENT T& value_at(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

SW_ELEMENT bool is_float8(Dtype dtype) {
  return dtype == Dtype::kF8E4M3 || dtype == Dtype::kF8E5M2;
}
SW_ELEMENT bool holds_floats(Dtype dtype) {
  return dtype == Dtype::kF64 || is_trainable(dtype) || is_float8(dtype);
}

SW_ELEMENT double load_float(const void* value, Dtype dtype) {
  if (dtype == Dtype::kF64) return value_at<double>(value);
  if (dtype == Dtype::kF8E4M3) return static_cast<float>(value_at<Float8E4M3>(value));
  if (dtype == Dtype::kF8E5M2) return static_cast<float>(value_at<Float8E5M2>(value));
  return decode(fetch({value, 1, dtype}, Single{0}))[0];
}

SW_ELEMENT void store_float(double x, void* value, Dtype dtype) {
  if (dtype == Dtype::kF64) {
    value_at<double>(value) = x;
  } else if (dtype == Dtype::kF8E4M3) {
    value_at<Float8E4M3>(value) = Float8E4M3(static_cast<float>(x));
  } else if (dtype == Dtype::kF8E5M2) {
    value_at<Float8E5M2>(value) = Float8E5M2(static_cast<float>(x));
  } else {
    store(Pack<1>{{static_cast<float>(x)}}, {value, 1, dtype}, Single{0});
  }
}

SW_ELEMENT int64_t load_integer(const void* value, Dtype dtype) {
  if (size_of(dtype) == 8) return value_at<int64_t>(value);
  if (dtype == Dtype::kI32) return value_at<int32_t>(value);
  if (dtype == Dtype::kU32) return value_at<uint32_t>(value);
  if (dtype == Dtype::kI16) return value_at<int16_t>(value);
  if (dtype == Dtype::kU16) return value_at<uint16_t>(value);
  if (dtype == Dtype::kI8) return value_at<int8_t>(value);
  return value_at<uint8_t>(value);
}

// Stores the low bytes of `bits`.
SW_ELEMENT void store_integer(uint64_t bits, void* value, Dtype dtype) {
  if (size_of(dtype) == 8) value_at<uint64_t>(value) = bits;
  if (size_of(dtype) == 4) value_at<uint32_t>(value) = bits;
  if (size_of(dtype) == 2) value_at<uint16_t>(value) = bits;
  if (size_of(dtype) == 1) value_at<uint8_t>(value) = bits;
}

SW_ELEMENT void encode_value(const ReduceFormat& format, const void* value, void* encoded) {
  const Dtype dtype = format.original;
  auto* words = static_cast<int64_t*>(encoded);
  if (format.dtype == Dtype::kF32) {
    value_at<float>(encoded) = static_cast<float>(load_float(value, dtype));
  } else if (holds_floats(dtype)) {
    const double x = load_float(value, dtype);
    // Both of these keys decode as a NaN.
    const int64_t winner = format.op == Op::kMin ? INT64_MIN : INT64_MAX;
    words[0] = x != x ? winner : ordered(__double_as_longlong(x));
  } else if (const int64_t whole = load_integer(value, dtype); is_bitwise(format.op)) {
#pragma unroll 1
    for (size_t bit = 0; bit < format.words; ++bit) {
      static_cast<uint8_t*>(encoded)[bit] = whole >> bit & 1;
    }
  } else if (format.words == 2) {
    words[0] = dtype == Dtype::kU64 ? whole >> 32 & 0xFFFFFFFF : whole >> 32;
    words[1] = whole & 0xFFFFFFFF;
  } else {
    words[0] = whole;
  }
}

SW_ELEMENT void decode_value(const ReduceFormat& format, const void* encoded, int divisor,
                             void* value) {
  const Dtype dtype = format.original;
  const auto* words = static_cast<const int64_t*>(encoded);
  if (format.dtype == Dtype::kF32) {
    store_float(finish_total(value_at<float>(encoded), format.op, divisor, format.scale), value,
                dtype);
  } else if (format.dtype == Dtype::kF64) {
    store_float(finish_total(value_at<double>(encoded), format.op, divisor, format.scale), value,
                dtype);
  } else if (holds_floats(dtype)) {
    store_float(__longlong_as_double(ordered(words[0])), value, dtype);
  } else if (is_bitwise(format.op)) {
    uint64_t bits = 0;
#pragma unroll 1
    for (size_t bit = 0; bit < format.words; ++bit) {
      bits |= uint64_t{static_cast<const uint8_t*>(encoded)[bit] & 1U} << bit;
    }
    store_integer(bits, value, dtype);
  } else if (format.words == 2) {
    store_integer((Int128{words[0]} * (Int128{1} << 32) + words[1]) / divisor, value, dtype);
  } else {
    store_integer(words[0] / divisor, value, dtype);
  }
}

// Converts to or from any other format. Training sends little of those, so this stays simple.
template <bool kEncodes>
SW_KERNEL(recode_words_kernel, RecodeArgs) {
  const ReduceFormat& format = args.format;
  const RowPiece part = own_row_piece(args);
#pragma unroll 1
  for (size_t i = lane_index(); i < part.count; i += kWarp) {
    if constexpr (kEncodes) {
      encode_value(format, element(args.from, part.from + i, format.original),
                   element(args.to, (part.to + i) * format.words, format.dtype));
    } else {
      decode_value(format, element(args.from, (part.from + i) * format.words, format.dtype),
                   args.divisor, element(args.to, part.to + i, format.original));
    }
  }
}

template <bool kEncodes>
void recode(const RecodeArgs& args, Stream stream) {
  const size_t blocks = divide_up(args.rows * args.pieces.count(), kPiecesPerBlock);
  if (args.format.dtype == Dtype::kF32 && is_trainable(args.format.original)) {
    launch<recode_floats_kernel<kEncodes>>(blocks, stream, args);
  } else {
    launch<recode_words_kernel<kEncodes>>(blocks, stream, args);
  }
}

}  // namespace

ReduceFormat::ReduceFormat(const Signature& call)
    : original(call.dtype), op(call.op), scale(call.scale), dtype(call.dtype) {
  if (is_bitwise(op)) {
    dtype = Dtype::kU8;
    words = 8 * size_of(original);
  } else if (!is_float(original) && (op == Op::kAvg || size_of(original) == 2)) {
    dtype = Dtype::kI64;
    words = size_of(original) == 8 ? 2 : 1;
  } else if (is_float(original) && (op == Op::kMin || op == Op::kMax)) {
    dtype = Dtype::kI64;
  } else if (is_narrow_float(original)) {
    dtype = Dtype::kF32;
  }
}

void ReduceFormat::encode(const void* from, size_t count, size_t rows, size_t stride, void* to,
                          Stream stream) const {
  recode<true>({*this, from, to, {count, piece_size_for(rows * count)}, rows, stride, 1}, stream);
}

void ReduceFormat::decode(const void* from, size_t count, int ranks, void* to,
                          Stream stream) const {
  recode<false>({*this, from, to, pieces_of(count), 1, 0, op == Op::kAvg ? ranks : 1}, stream);
}

}  // namespace shardwise::nccl
