// The optimizers: the second pass of a step.
#include "kernels/cuda/peer_buffers.cuh"
#include "kernels/cuda/sent_weights.cuh"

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
  PeerBufferArray flat_copies;
  const Coefficients* coefficients;
  ConstBuffer published;
  SentWeights sent;
};

// Gives `master` the value of `weights` wherever it does not round to that. Returns whether this
// lane has such a place.
template <int kWidth>
SW_ELEMENT bool reconcile_pack(Pack<kWidth>& master, const Raw<kWidth>& weights) {
  const auto weight = decode(weights);
  const auto rounded = decode(encode(master, weights.dtype));
  bool differs = false;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    differs |= rounded[e] != weight[e];
    master[e] = rounded[e] == weight[e] ? master[e] : weight[e];
  }
  return differs;
}

// This warp's piece of every table, and its coefficients.
struct UpdatePiece {
  void* params;
  void* grads;
  void* moment1;
  void* moment2;
  void* copy;
  size_t flat_offset;
  unsigned count;
  Dtype param_type;
  Dtype grad_type;
  Dtype copy_type;
  Coefficients coefficients;
};

// Finds this warp's piece of every table in one look-up, so that the loads are in flight together.
SW_ELEMENT UpdatePiece locate_update(const UpdateArgs& args) {
  return for_the_warp([&] {
    const Piece piece = args.params.piece(warp_index());
    const Buffer params = args.params.slice(piece);
    const Buffer grads = args.grads.slice(piece);
    const Buffer copy = args.copies.slice(piece);
    Coefficients coefficients = args.coefficients[args.params.entries[piece.entry].param];
    coefficients.seed = 0;  // Only 8-bit state needs it, and this spares its load.
    return UpdatePiece{.params = params.data,
                       .grads = grads.data,
                       .moment1 = args.moment1.slice(piece).data,
                       .moment2 = args.moment2.slice(piece).data,
                       .copy = copy.data,
                       .flat_offset = args.params.flat_offset(piece),
                       .count = static_cast<unsigned>(piece.count),
                       .param_type = params.dtype,
                       .grad_type = grads.dtype,
                       .copy_type = copy.dtype,
                       .coefficients = coefficients};
  });
}

template <int kWidth>
struct UpdateInputs {
  Raw<kWidth> weight, gradient, moment1, moment2, published;
};

// With kSends it walks by a codec's blocks, and encodes the new weights.
template <bool kSends>
SW_ELEMENT void update_piece(const UpdateArgs& args) {
  if (warp_index() >= args.params.pieces) return;
  const UpdatePiece piece = locate_update(args);
  const Coefficients& c = piece.coefficients;
  if (!kSends && c.rule == Rule::kSkip) return;
  const bool steps = c.rule != Rule::kPublish;
  const bool has1 = c.rule == Rule::kMomentum || c.rule == Rule::kAdam;
  const bool has2 = c.rule == Rule::kAdam;

  const Buffer params{piece.params, piece.count, piece.param_type};
  const Buffer grads{piece.grads, piece.count, piece.grad_type};
  const Buffer first{has1 ? piece.moment1 : nullptr, piece.count, Dtype::kF32};
  const Buffer second{has2 ? piece.moment2 : nullptr, piece.count, Dtype::kF32};
  const Buffer copy{piece.copy, piece.count, piece.copy_type};
  // Spelled so that the compiler knows of its 16 bits, which take half the registers.
  const Dtype narrow = args.published.dtype == Dtype::kF16 ? Dtype::kF16 : Dtype::kBF16;
  const bool reconciles = args.published.count > 0;
  const ConstBuffer published{
      reconciles ? element(args.published.data, piece.flat_offset, narrow) : nullptr, piece.count,
      narrow};

  const auto load = [&]<class At>(At at) {
    return UpdateInputs<At::kWidth>{fetch(params, at), fetch(grads, at, steps),
                                    fetch(first, at, has1), fetch(second, at, has2),
                                    fetch(published, at, reconciles)};
  };
  const auto step = [&]<class At>(At at, const auto& inputs) {
    auto weight = decode(inputs.weight);
    const bool was_written = reconciles && reconcile_pack(weight, inputs.published);
    if (was_written && !steps) store(weight, {piece.params, piece.count, Dtype::kF32}, at);
    if (steps) {
      const auto gradient = decode(inputs.gradient);
      auto moment1 = decode(inputs.moment1);
      auto moment2 = decode(inputs.moment2);
#pragma unroll
      for (int e = 0; e < At::kWidth; ++e) {
        update_element(c.rule, c, gradient[e], weight[e], moment1[e], moment2[e]);
      }
      store(weight, params, at);
      if (has1) store(moment1, first, at);
      if (has2) store(moment2, second, at);
      if (copy.data != nullptr) store(weight, copy, at);
    }
    return weight;
  };

  if constexpr (kSends) {
    const SentPiece sent(args.sent, piece.flat_offset, params);
    if (c.rule == Rule::kSkip) return sent.send_unchanged();
    walk_quads<1>(
        piece.count,
        [&](Quad at) {
          return RawPair{load(at), sent.fetch_base(at)};
        },
        [&](Quad at, const auto& raws) { sent.send(step(at, raws.first), raws.second, at); });
  } else {
    const bool all_aligned =
        aligned(params.data, grads.data, first.data, second.data, copy.data, published.data) &&
        args.flat_copies.aligned_at(piece.flat_offset);
    walk<1>(piece.count, all_aligned, load, [&](auto at, const auto& inputs) {
      store_each(step(at, inputs), args.flat_copies, piece.flat_offset, at);
    });
  }
}

SW_KERNEL(update_kernel, UpdateArgs, 3) { update_piece<false>(args); }
SW_KERNEL(update_and_encode_kernel, UpdateArgs, 2) { update_piece<true>(args); }

struct ReconcileArgs {
  ConstBuffer weights;
  Buffer master;
  Pieces pieces;
};

SW_KERNEL(reconcile_kernel, ReconcileArgs) {
  const Piece piece = args.pieces.at(warp_index());
  const ConstBuffer weights = args.weights.slice(piece.first, piece.count);
  const Buffer master{element(args.master.data, piece.first, Dtype::kF32), piece.count,
                      Dtype::kF32};
  const auto load = [&](auto at) { return RawPair{fetch(weights, at), fetch(master, at)}; };
  const bool all_aligned = aligned(weights.data, master.data);
  walk<1>(piece.count, all_aligned, load, [&]<class At>(At at, const auto& raws) {
    auto precise = decode(raws.second);
    // An offloaded master is across the bus, so only changes are written.
    if (reconcile_pack(precise, raws.first)) store(precise, master, at);
  });
}

}  // namespace

void CudaKernels::prepare(const Preparation& preparation, Stream stream) {
  launch<prepare_kernel>(device(), divide_up(preparation.params, kThreads), stream, preparation);
}

void CudaKernels::update(const Update& u, Stream stream) {
  if (u.encoded) return update_encoded(u, stream);
  const UpdateArgs args{.params = u.params.view(),
                        .grads = u.grads.view(),
                        .moment1 = u.moment1.view(),
                        .moment2 = u.moment2.view(),
                        .copies = u.copies.view(),
                        .flat_copies = PeerBufferArray(u.flat_copies),
                        .coefficients = u.coefficients,
                        .published = u.published,
                        .sent = u.sent.value_or(SentWeights{})};
  const size_t blocks = block_count(u.params);
  if (u.sent) return launch<update_and_encode_kernel>(device(), blocks, stream, args);
  launch<update_kernel>(device(), blocks, stream, args);
}

void CudaKernels::reconcile(ConstBuffer weights, Buffer master, Stream stream) {
  const Pieces pieces = pieces_of(master.count);
  launch<reconcile_kernel>(device(), pieces.blocks(), stream,
                           ReconcileArgs{weights, master, pieces});
}

}  // namespace shardwise::cuda
