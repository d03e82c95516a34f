// The CUDA kernels for norms and clipping. kernels/norm_math.hpp explains the algorithm.
#include "kernels/cuda/norm_accumulator.cuh"

namespace shardwise::cuda {
namespace {

struct MeasureArgs {
  TableView table;
  BlockNorms blocks;
};

// Computes each block's norm. The version for any other p is compiled apart, so that it takes no
// registers from the one for 1, 2 and infinity.
template <bool kOtherP>
SW_KERNEL(measure_kernel, MeasureArgs, 4) {
  const bool has_piece = warp_index() < args.table.pieces;
  const ConstBuffer values = has_piece ? locate(args.table).values : Buffer{};
  const auto for_each_pack = [&](const auto& use) {
    walk<kOtherP ? 1 : 4>(
        values.count, aligned(values.data), [&](auto at) { return fetch(values, at); },
        [&](auto /*at*/, const auto& raw) { use(decode(raw)); });
  };

  const double p = args.blocks.p;
  NormAccumulator accumulator(norm_kind(p));
  for_each_pack([&](const auto& pack) { accumulator.add(pack); });
  double norm = accumulator.block_norm();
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

// Calls `use` for this thread's share of the partial norms. One block reads them all, so each
// thread keeps many loads in flight.
template <class Use>
SW_ELEMENT void for_each_part(const FoldArgs& args, const Use& use) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (size_t first = threadIdx.x; first < args.count; first += kInFlight * kThreads) {
    double parts[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * kThreads < args.count) parts[k] = args.parts.norms[first + k * kThreads];
    }
#pragma unroll
    for (const double part : parts) use(part);
  }
}

SW_KERNEL(fold_kernel, FoldArgs) {
  const double p = args.parts.p;
  double total = 0;
  double norm = 0;
  if (p == 1 || p == 2) {  // These sums cannot overflow, and carry inf and NaN by themselves.
    for_each_part(args, [&](double part) { total += p == 1 ? part : part * part; });
    total = reduce_block(total, false);
    norm = p == 1 ? total : sqrt(total);
  } else {
    for_each_part(args, [&](double part) { norm = max_or_nan(norm, part); });
    norm = reduce_block(norm, true);
    if (!norm_is_largest(norm, p)) {
#pragma unroll 1
      for (size_t i = threadIdx.x; i < args.count; i += kThreads) {
        total += pow(args.parts.norms[i] / norm, p);
      }
      norm *= root(reduce_block(total, false), p);
    }
  }
  if (threadIdx.x == 0) *args.norm = norm;
}

struct SumPowersArgs {
  const NormParts* tensors;
  double p;
  double* sums;
};

// A block takes one tensor.
SW_KERNEL(sum_powers_kernel, SumPowersArgs) {
  const NormParts parts = args.tensors[blockIdx.x];
  const size_t loose = parts.head.count + parts.tail.count;
  const auto at = [](ConstBuffer values, unsigned index) {
    return decode(fetch(values, Single{index}))[0];
  };
  double sum = 0;
#pragma unroll 1
  for (size_t i = threadIdx.x; i < loose + parts.block_count; i += kThreads) {
    const double value = i >= loose             ? parts.blocks[i - loose]
                         : i < parts.head.count ? at(parts.head, i)
                                                : at(parts.tail, i - parts.head.count);
    sum = add_power(sum, value, args.p);
  }
  sum = reduce_block(sum, norm_kind(args.p) == NormKind::kMax);
  if (threadIdx.x == 0) args.sums[blockIdx.x] = sum;
}

struct TakeRootsArgs {
  const double* sums;
  size_t count;
  double p;
  double* norms;
};

SW_KERNEL(take_roots_kernel, TakeRootsArgs) {
  const size_t i = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < args.count) args.norms[i] = norm_of_powers(args.sums[i], args.p);
}

struct ComputeClipArgs {
  ClipInputs clip_inputs;
  ClipResult* clip_result;
};

SW_KERNEL(clip_factor_kernel, ComputeClipArgs) {
  if (threadIdx.x == 0) *args.clip_result = args.clip_inputs.compute_clip();
}

struct ClipArgs {
  TableView table;
  const ClipResult* clip_result;
};

SW_KERNEL(clip_kernel, ClipArgs, 4) {
  const ClipResult clip_result = for_the_warp([&] { return *args.clip_result; });
  if (warp_index() >= args.table.pieces || !clip_result.changes_gradients()) return;
  const Buffer values = locate(args.table).values;
  const auto load = [&](auto at) { return fetch(values, at); };
  walk<4>(values.count, aligned(values.data), load, [&](auto at, const auto& raw) {
    auto pack = decode(raw);
    for (float& x : pack.values) x = clip_element(x, clip_result.multiplier, clip_result.limit);
    store(pack, values, at);
  });
}

}  // namespace

void CudaKernels::measure(const TensorTable& table, BlockNorms blocks, Stream stream) {
  const MeasureArgs args{table.view(), blocks};
  if (norm_kind(blocks.p) == NormKind::kOther) {
    return launch<measure_kernel<true>>(device(), block_count(table), stream, args);
  }
  launch<measure_kernel<false>>(device(), block_count(table), stream, args);
}

void CudaKernels::fold(BlockNorms parts, size_t count, double* norm, Stream stream) {
  launch<fold_kernel>(device(), 1, stream, FoldArgs{parts, count, norm});
}

void CudaKernels::sum_powers(const NormParts* tensors, size_t count, double p, double* sums,
                             Stream stream) {
  launch<sum_powers_kernel>(device(), count, stream, SumPowersArgs{tensors, p, sums});
}

void CudaKernels::take_roots(const double* sums, size_t count, double p, double* norms,
                             Stream stream) {
  launch<take_roots_kernel>(device(), divide_up(count, kThreads), stream,
                            TakeRootsArgs{sums, count, p, norms});
}

void CudaKernels::compute_clip(const ClipInputs& clip_inputs, ClipResult* clip_result,
                               Stream stream) {
  launch<clip_factor_kernel>(device(), 1, stream, ComputeClipArgs{clip_inputs, clip_result});
}

void CudaKernels::clip(const TensorTable& table, const ClipResult* clip_result, Stream stream) {
  launch<clip_kernel>(device(), block_count(table), stream, ClipArgs{table.view(), clip_result});
}

}  // namespace shardwise::cuda
