// The reductions of collectives whose data another library has moved.
#include "kernels/cuda/combine.cuh"

namespace shardwise::cuda {
namespace {

struct CombineArgs {
  FlatArray sources;
  FlatArray results;
  size_t count;
  Op op;
  int ranks;
};

template <class Combiner>
SW_KERNEL(combine_kernel, CombineArgs) {
  Combiner::combine(args.sources, args.results, plain_piece(args.count), args.op, args.ranks);
}

}  // namespace

void CudaKernels::combine(const Combination& c, Stream stream) {
  const OnDevice scope = on_device();
  const CombineArgs args{FlatArray(c.sources, c.dtype), FlatArray(c.results, c.dtype), c.count,
                         c.op, c.ranks};
  with_combiner(c.dtype, c.op, [&]<class Combiner>() {
    launch<combine_kernel<Combiner>>(plain_blocks(c.count), stream, args);
  });
}

}  // namespace shardwise::cuda
