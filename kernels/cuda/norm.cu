// Norms and clipping.
#include "kernels/cuda/meter.cuh"

namespace shardwise::cuda {
namespace {

struct MeasureArgs {
  TableView table;
  BlockNorms blocks;
};

// Compiled apart, the other p do not take registers from 1, 2 and infinity.
template <bool kOtherP>
SW_KERNEL(measure_kernel, MeasureArgs) {
  const bool has_piece = warp_index() < args.table.pieces;
  const ConstBuffer values = has_piece ? locate(args.table).values : Buffer{};
  const auto for_each_pack = [&](const auto& use) {
    walk(values.count, aligned(values.data),
         [&](unsigned i, auto width) { use(decode(fetch(values, i, width))); });
  };

  const double p = args.blocks.p;
  Meter meter(norm_kind(p));
  for_each_pack([&](const auto& pack) { meter.add(pack); });
  double norm = meter.block_norm();
  if (kOtherP && !norm_is_largest(norm, p)) {
    const float largest = norm;
    const float exponent = p;
    double total = 0;
    for_each_pack([&](const auto& pack) {
      for (const float x : pack.values) total += powf(fabsf(x) / largest, exponent);
    });
    norm *= root(reduce_block(total, false), p);
  }
  if (threadIdx.x == 0) args.blocks.norms[blockIdx.x] = norm;
}

struct FoldArgs {
  BlockNorms parts;
  size_t count;
  double* norm;
};

SW_KERNEL(fold_kernel, FoldArgs) {
  const double p = args.parts.p;
  double norm = 0;
  for (size_t i = threadIdx.x; i < args.count; i += kThreads) {
    norm = max_or_nan(norm, args.parts.norms[i]);
  }
  norm = reduce_block(norm, true);
  if (!norm_is_largest(norm, p)) {
    const double unit = norm_unit(norm, p);
    double total = 0;
    for (size_t i = threadIdx.x; i < args.count; i += kThreads) {
      total += power(args.parts.norms[i] / unit, p);
    }
    norm = unit * root(reduce_block(total, false), p);
  }
  if (threadIdx.x == 0) *args.norm = norm;
}

struct JudgeArgs {
  Evidence evidence;
  Verdict* verdict;
};

SW_KERNEL(judge_kernel, JudgeArgs) {
  if (threadIdx.x == 0) *args.verdict = args.evidence.judge();
}

struct ClipArgs {
  TableView table;
  const Verdict* verdict;
};

SW_KERNEL(clip_kernel, ClipArgs) {
  const Verdict verdict = for_the_warp([&] { return *args.verdict; });
  if (warp_index() >= args.table.pieces || !verdict.changes_gradients()) return;
  const Buffer values = locate(args.table).values;
  walk(values.count, aligned(values.data), [&](unsigned i, auto width) {
    auto pack = decode(fetch(values, i, width));
    for (float& x : pack.values) x = clip_element(x, verdict.multiplier, verdict.limit);
    store(pack, values, i);
  });
}

}  // namespace

void CudaKernels::measure(const TensorTable& table, BlockNorms blocks, Stream stream) {
  const OnDevice scope = on_device();
  const MeasureArgs args{table.view(), blocks};
  if (norm_kind(blocks.p) == NormKind::kOther) {
    return launch<measure_kernel<true>>(block_count(table), stream, args);
  }
  launch<measure_kernel<false>>(block_count(table), stream, args);
}

void CudaKernels::fold(BlockNorms parts, size_t count, double* norm, Stream stream) {
  const OnDevice scope = on_device();
  launch<fold_kernel>(1, stream, FoldArgs{parts, count, norm});
}

void CudaKernels::judge(const Evidence& evidence, Verdict* verdict, Stream stream) {
  const OnDevice scope = on_device();
  launch<judge_kernel>(1, stream, JudgeArgs{evidence, verdict});
}

void CudaKernels::clip(const TensorTable& table, const Verdict* verdict, Stream stream) {
  const OnDevice scope = on_device();
  launch<clip_kernel>(block_count(table), stream, ClipArgs{table.view(), verdict});
}

}  // namespace shardwise::cuda
