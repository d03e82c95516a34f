// The optimizers: the second pass of a step.
#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {
namespace {

SW_KERNEL(prepare_kernel, Preparation) {
  const size_t param = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (param < args.params) args.apply(param);
}

struct UpdateArgs {
  TableView params;
  TableView grads;
  TableView moment1;
  TableView moment2;
  TableView copies;
  FlatArray flat_copies;
  const Coefficients* coefficients;
};

SW_KERNEL(update_kernel, UpdateArgs) {
  if (warp_index() >= args.params.pieces) return;
  const Located located = locate(args.params);
  const Piece piece = located.piece;
  const Coefficients c =
      for_the_warp([&] { return args.coefficients[args.params.entries[piece.entry].param]; });
  if (c.rule == Rule::kSkip) return;
  const bool has1 = c.rule == Rule::kMomentum || c.rule == Rule::kAdam;
  const bool has2 = c.rule == Rule::kAdam;

  const auto slice_of = [&](const TableView& table) {
    return for_the_warp([&] { return table.slice(piece); });
  };
  const Buffer params = located.values;
  const Buffer grads = slice_of(args.grads);
  const Buffer first{has1 ? slice_of(args.moment1).data : nullptr, piece.count, Dtype::kF32};
  const Buffer second{has2 ? slice_of(args.moment2).data : nullptr, piece.count, Dtype::kF32};
  const Buffer copy = slice_of(args.copies);
  const size_t offset = located.flat_offset;
  const bool all_aligned = aligned(params.data, grads.data, first.data, second.data, copy.data) &&
                           args.flat_copies.aligned_at(offset);

  if (c.rule == Rule::kPublish) {
    return walk(piece.count, all_aligned, [&](unsigned i, auto width) {
      store_each(decode(fetch(params, i, width)), args.flat_copies, offset, i);
    });
  }
  walk(piece.count, all_aligned, [&]<int kWidth>(unsigned i, Width<kWidth> width) {
    constexpr Raw<kWidth> kZeros{{}, Dtype::kF32};
    const Raw<kWidth> raw_weight = fetch(params, i, width);
    const Raw<kWidth> raw_gradient = fetch(grads, i, width);
    Pack<kWidth> moment1 = decode(has1 ? fetch(first, i, width) : kZeros);
    Pack<kWidth> moment2 = decode(has2 ? fetch(second, i, width) : kZeros);
    Pack<kWidth> weight = decode(raw_weight);
    const Pack<kWidth> gradient = decode(raw_gradient);

#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      update_element(c.rule, c, gradient[e], weight[e], moment1[e], moment2[e]);
    }

    store(weight, params, i);
    if (has1) store(moment1, first, i);
    if (has2) store(moment2, second, i);
    if (copy.data != nullptr) store(weight, copy, i);
    store_each(weight, args.flat_copies, offset, i);
  });
}

struct ReconcileArgs {
  ConstBuffer weights;
  Buffer master;
};

SW_KERNEL(reconcile_kernel, ReconcileArgs) {
  const Piece piece = plain_piece(args.master.count);
  const ConstBuffer weights = args.weights.slice(piece.first, piece.count);
  const Buffer master = args.master.slice(piece.first, piece.count);
  walk(piece.count, aligned(weights.data, master.data), [&](unsigned i, auto width) {
    const auto weight = decode(fetch(weights, i, width));
    auto precise = decode(fetch(master, i, width));
    const auto rounded = decode(encode(precise, weights.dtype));
    for (int e = 0; e < width.kValue; ++e)
      precise[e] = rounded[e] == weight[e] ? precise[e] : weight[e];
    store(precise, master, i);
  });
}

}  // namespace

void CudaKernels::prepare(const Preparation& preparation, Stream stream) {
  const OnDevice scope = on_device();
  launch<prepare_kernel>(divide_up(preparation.params, kThreads), stream, preparation);
}

void CudaKernels::update(const Update& u, Stream stream) {
  const OnDevice scope = on_device();
  launch<update_kernel>(
      block_count(u.params), stream,
      UpdateArgs{u.params.view(), u.grads.view(), u.moment1.view(), u.moment2.view(),
                 u.copies.view(), FlatArray(u.flat_copies.data, u.flat_copies.dtype),
                 u.coefficients});
}

void CudaKernels::reconcile(ConstBuffer weights, Buffer master, Stream stream) {
  const OnDevice scope = on_device();
  launch<reconcile_kernel>(plain_blocks(master.count), stream, ReconcileArgs{weights, master});
}

}  // namespace shardwise::cuda
