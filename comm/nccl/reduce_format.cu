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
        store(pack, to, at);
      });
}

// Maps the bits of a double to an integer of the same order, and back.
SW_ELEMENT int64_t ordered(int64_t bits) { return bits < 0 ? bits ^ INT64_MAX : bits; }

SW_ELEMENT void encode_value(const ReduceFormat& format, const void* value, int64_t* words) {
  const Dtype dtype = format.original;
  if (dtype == Dtype::kI64) {
    const int64_t whole = *static_cast<const int64_t*>(value);
    words[0] = whole >> 32;
    words[1] = whole & 0xFFFFFFFF;
  } else if (dtype == Dtype::kI32) {
    words[0] = *static_cast<const int32_t*>(value);
  } else if (dtype == Dtype::kU8) {
    words[0] = *static_cast<const uint8_t*>(value);
  } else {
    const double x = dtype == Dtype::kF64 ? *static_cast<const double*>(value)
                                          : decode(fetch({value, 1, dtype}, Single{0}))[0];
    // Both of these keys decode as a NaN.
    const int64_t winner = format.op == Op::kMin ? INT64_MIN : INT64_MAX;
    words[0] = x != x ? winner : ordered(__double_as_longlong(x));
  }
}

SW_ELEMENT void decode_value(const ReduceFormat& format, const int64_t* words, int divisor,
                             void* value) {
  const Dtype dtype = format.original;
  if (dtype == Dtype::kI64) {
    *static_cast<int64_t*>(value) = (Int128{words[0]} * (Int128{1} << 32) + words[1]) / divisor;
  } else if (dtype == Dtype::kI32) {
    *static_cast<int32_t*>(value) = words[0] / divisor;
  } else if (dtype == Dtype::kU8) {
    *static_cast<uint8_t*>(value) = words[0] / divisor;
  } else if (format.dtype == Dtype::kF64) {
    *static_cast<double*>(value) = __longlong_as_double(words[0]) / divisor;
  } else if (dtype == Dtype::kF64) {
    *static_cast<double*>(value) = __longlong_as_double(ordered(words[0]));
  } else {
    const auto x = static_cast<float>(__longlong_as_double(ordered(words[0])));
    store(Pack<1>{{x}}, {value, 1, dtype}, Single{0});
  }
}

// Converts to or from a 64-bit format. Training sends little of those, so this stays simple.
template <bool kEncodes>
SW_KERNEL(recode_words_kernel, RecodeArgs) {
  const ReduceFormat& format = args.format;
  const RowPiece part = own_row_piece(args);
#pragma unroll 1
  for (size_t i = lane_index(); i < part.count; i += kWarp) {
    if constexpr (kEncodes) {
      encode_value(format, element(args.from, part.from + i, format.original),
                   static_cast<int64_t*>(args.to) + (part.to + i) * format.words);
    } else {
      decode_value(format, static_cast<const int64_t*>(args.from) + (part.from + i) * format.words,
                   args.divisor, element(args.to, part.to + i, format.original));
    }
  }
}

template <bool kEncodes>
void recode(const RecodeArgs& args, Stream stream) {
  const size_t blocks = divide_up(args.rows * args.pieces.count(), kPiecesPerBlock);
  if (args.format.dtype == Dtype::kF32) {
    launch<recode_floats_kernel<kEncodes>>(blocks, stream, args);
  } else {
    launch<recode_words_kernel<kEncodes>>(blocks, stream, args);
  }
}

}  // namespace

ReduceFormat::ReduceFormat(Dtype original_dtype, Op reduction)
    : original(original_dtype), op(reduction), dtype(original_dtype) {
  if (is_integer(original) ? op == Op::kAvg : op == Op::kMin || op == Op::kMax) {
    dtype = Dtype::kI64;
    words = original == Dtype::kI64 ? 2 : 1;
  } else if (size_of(original) == 2) {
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
