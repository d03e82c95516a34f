// The reductions of collectives.
#include "kernels/accumulator.hpp"
#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {
namespace {

struct CombineArgs {
  FlatArray sources;
  FlatArray results;
  size_t count;
  Op op;
  int ranks;
};

SW_KERNEL(combine_floats, CombineArgs) {
  const Piece piece = plain_piece(args.count);
  const bool all_aligned = args.sources.aligned_at(0) && args.results.aligned_at(0);
  walk(piece.count, all_aligned, [&](unsigned i, auto width) {
    auto total = combine_packs(args.op, args.sources, piece.first, i, width);
    if (args.op == Op::kAvg) {
      for (float& x : total.values) x /= static_cast<float>(args.ranks);
    }
    store(total, args.results, piece.first, i);
  });
}

// NCCL reduces these types itself in all but a few rare operations, so this stays simple.
template <class T, class Accumulator>
SW_KERNEL(combine_plain, CombineArgs) {
  const Piece piece = plain_piece(args.count);
  for (size_t i = piece.first + lane_index(); i < piece.first + piece.count; i += kWarp) {
    const auto at = [&](const FlatArray& flats, int k) -> T& {
      return *static_cast<T*>(flats.slice(k, i, 1).data);
    };
    Accumulator total = at(args.sources, 0);
    for (int k = 1; k < args.sources.count(); ++k) {
      total = combine_elements<Accumulator>(args.op, total, at(args.sources, k));
    }
    if (args.op == Op::kAvg) total /= args.ranks;
    for (int k = 0; k < args.results.count(); ++k) at(args.results, k) = static_cast<T>(total);
  }
}

}  // namespace

void CudaKernels::combine(const Combination& c, Stream stream) {
  const OnDevice scope = on_device();
  const CombineArgs args{FlatArray(c.sources, c.dtype), FlatArray(c.results, c.dtype), c.count,
                         c.op, c.ranks};
  if (is_trainable(c.dtype)) return launch(combine_floats, plain_blocks(c.count), stream, args);
  with_accumulator(c.dtype, c.op, [&]<class T, class Accumulator>() {
    launch(combine_plain<T, Accumulator>, plain_blocks(c.count), stream, args);
  });
}

}  // namespace shardwise::cuda
