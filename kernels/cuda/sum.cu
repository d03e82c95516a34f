// Copies, casts and sums: flatten, unflatten and the first pass of a step.
#include "kernels/cuda/meter.cuh"

namespace shardwise::cuda {
namespace {

// Stores `pack`, scaled and accumulated, and returns that.
template <int kWidth>
SW_ELEMENT Pack<kWidth> blend_into(Pack<kWidth> pack, Blend blend, Buffer to, unsigned index) {
  for (float& x : pack.values) x *= blend.scale;
  if (blend.accumulate) {
    const Pack<kWidth> old = decode(fetch(to, index, Width<kWidth>()));
    for (int i = 0; i < kWidth; ++i) pack[i] += old[i];
  }
  store(pack, to, index);
  return pack;
}

SW_ELEMENT void convert_piece(ConstBuffer from, Buffer to, Blend blend) {
  if (blend.is_copy(from.dtype, to.dtype)) return copy_piece(from, to.data);
  walk(to.count, aligned(from.data, to.data),
       [&](unsigned i, auto width) { blend_into(decode(fetch(from, i, width)), blend, to, i); });
}

struct ConvertArgs {
  ConstBuffer from;
  Buffer to;
  Blend blend;
};

SW_KERNEL(convert_kernel, ConvertArgs) {
  const Piece piece = plain_piece(args.to.count);
  convert_piece(args.from.slice(piece.first, piece.count), args.to.slice(piece.first, piece.count),
                args.blend);
}

struct FlattenArgs {
  TableView from;
  Buffer flat;
  size_t alignment;
  Blend blend;
};

SW_KERNEL(flatten_kernel, FlattenArgs) {
  if (warp_index() >= args.from.pieces) return;
  const auto [piece, values, offset] = locate(args.from);
  const Buffer into = args.flat.slice(offset, piece.count);
  const size_t end = piece.first + piece.count;
  const size_t whole =
      for_the_warp([&, entry = piece.entry] { return args.from.entries[entry].tensor.count; });
  const bool pads = !args.blend.accumulate && end == whole;
  convert_piece(values, into, args.blend);
  if (!pads) return;
  const Buffer padding = into.slice(piece.count, round_up(end, args.alignment) - end);
  for (size_t i = lane_index(); i < padding.bytes(); i += kWarp) {
    static_cast<uint8_t*>(padding.data)[i] = 0;
  }
}

constexpr size_t kBlocksBesideOtherWork = 64;

struct ReduceArgs {
  TableView into;
  FlatArray sources;
  FlatArray copies;
  Blend blend;
  NormKind measure;
  double* norms;
};

SW_ELEMENT void reduce_block_of(const ReduceArgs& args, size_t block) {
  Meter meter(args.measure);
  if (warp_index(block) < args.into.pieces) {
    const Located located = locate(args.into, block);
    const Piece piece = located.piece;
    const Buffer into = located.values;
    const size_t offset = located.flat_offset;
    if (args.sources.count() == 1 && args.copies.count() == 0 && args.measure == NormKind::kNone) {
      return convert_piece(args.sources.slice(0, offset, piece.count), into, args.blend);
    }
    const bool all_aligned =
        aligned(into.data) && args.sources.aligned_at(offset) && args.copies.aligned_at(offset);
    walk(piece.count, all_aligned, [&](unsigned i, auto width) {
      const auto sum = combine_packs(Op::kSum, args.sources, offset, i, width);
      const auto result = blend_into(sum, args.blend, into, i);
      store_each(result, args.copies, offset, i);
      meter.add(result);
    });
  }
  if (args.measure == NormKind::kNone) return;
  const double norm = meter.block_norm();
  if (threadIdx.x == 0) args.norms[block] = norm;
}

SW_KERNEL(reduce_kernel, ReduceArgs, 4) { reduce_block_of(args, blockIdx.x); }

// Compiled apart, since the loop takes registers that only a small grid can spare.
SW_KERNEL(narrow_reduce_kernel, ReduceArgs, 2) {
#pragma unroll 1
  for (size_t block = blockIdx.x; block * kPiecesPerBlock < args.into.pieces; block += gridDim.x) {
    reduce_block_of(args, block);
  }
}

}  // namespace

void CudaKernels::convert(ConstBuffer from, Buffer to, Blend blend, Stream stream) {
  const OnDevice scope = on_device();
  launch<convert_kernel>(plain_blocks(to.count), stream, ConvertArgs{from, to, blend});
}

void CudaKernels::flatten(const TensorTable& from, Buffer flat, size_t alignment, Blend blend,
                          Stream stream) {
  const OnDevice scope = on_device();
  launch<flatten_kernel>(block_count(from), stream,
                         FlattenArgs{from.view(), flat, alignment, blend});
}

void CudaKernels::reduce(const Reduction& r, Stream stream) {
  const OnDevice scope = on_device();
  const NormKind kind = r.measure.norms != nullptr ? norm_kind(r.measure.p) : NormKind::kNone;
  const bool fused = kind != NormKind::kOther;
  const ReduceArgs args{r.into.view(),
                        FlatArray(r.sources.data, r.sources.dtype),
                        FlatArray(r.copies.data, r.copies.dtype),
                        r.blend,
                        fused ? kind : NormKind::kNone,
                        r.measure.norms};
  if (r.sources.is_on_other_gpus) {
    launch<narrow_reduce_kernel>(std::min(block_count(r.into), kBlocksBesideOtherWork), stream,
                                 args);
  } else {
    launch<reduce_kernel>(block_count(r.into), stream, args);
  }
  if (!fused) measure(r.into, r.measure, stream);
}

}  // namespace shardwise::cuda
