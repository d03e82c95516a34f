// Copies, casts and sums: flatten, unflatten and the first pass of a step.
#include "kernels/cuda/blocks.cuh"
#include "kernels/cuda/norm_accumulator.cuh"
#include "kernels/cuda/peer_buffers.cuh"

namespace shardwise::cuda {
namespace {

// Stores `pack`, scaled and perhaps added to the `old` values, and returns that.
template <class At>
SW_ELEMENT Pack<At::kWidth> scale_add_into(Pack<At::kWidth> pack, const Raw<At::kWidth>& old,
                                           ScaleAdd scale_add, Buffer to, At at) {
  for (float& x : pack.values) x *= scale_add.scale;
  if (scale_add.accumulate) {
    const Pack<At::kWidth> addend = decode(old);
    for (int i = 0; i < At::kWidth; ++i) pack[i] += addend[i];
  }
  store(pack, to, at);
  return pack;
}

SW_ELEMENT void convert_piece(ConstBuffer from, Buffer to, ScaleAdd scale_add) {
  if (scale_add.is_copy(from.dtype, to.dtype)) return copy_piece(from, to.data);
  walk<2>(
      to.count, aligned(from.data, to.data),
      [&](auto at) {
        return RawPair{fetch(from, at), fetch(to, at, scale_add.accumulate)};
      },
      [&](auto at, const auto& raws) {
        scale_add_into(decode(raws.first), raws.second, scale_add, to, at);
      });
}

// Tensors whose addresses change from call to call, as a kernel argument.
template <int kCapacity>
struct ConvertArgs {
  struct Item {
    const void* from;
    void* to;
    size_t count;
    uint32_t first_piece;
    Dtype from_type;
    Dtype to_type;
    bool accumulate;
  };

  Item items[kCapacity];
  unsigned item_count;
  unsigned piece_size;
  float scale;
};

// Before CUDA 12.1 a kernel's arguments had to fit in 4 KiB.
constexpr int kManyTensors = CUDART_VERSION >= 12010 ? 1000 : 120;
// A launch copies all of its arguments, so most take a shorter list.
constexpr int kFewTensors = 32;

template <int kCapacity>
SW_KERNEL(convert_kernel, ConvertArgs<kCapacity>, 4) {
  // The last item that starts at or before this warp's piece.
  unsigned low = 0;
  for (unsigned high = args.item_count; high - low > 1;) {
    const unsigned middle = (low + high) / 2;
    if (args.items[middle].first_piece <= warp_index()) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const auto& item = args.items[low];
  const Piece piece = Pieces{item.count, args.piece_size}.at(warp_index() - item.first_piece);
  convert_piece({element(item.from, piece.first, item.from_type), piece.count, item.from_type},
                {element(item.to, piece.first, item.to_type), piece.count, item.to_type},
                {args.scale, item.accumulate});
}

template <int kCapacity>
void launch_conversions(const Device& device, std::span<const Conversion> conversions, float scale,
                        Stream stream) {
  size_t elements = 0;
  for (const Conversion& conversion : conversions) elements += conversion.to.count;
  ConvertArgs<kCapacity> args{{}, 0, static_cast<unsigned>(piece_size_for(elements)), scale};
  size_t pieces = 0;
  for (const auto& [from, to, accumulate] : conversions) {
    args.items[args.item_count++] = {from.data,  to.data,  to.count,  static_cast<uint32_t>(pieces),
                                     from.dtype, to.dtype, accumulate};
    pieces += divide_up(to.count, args.piece_size);
  }
  launch<convert_kernel<kCapacity>>(device, divide_up(pieces, kPiecesPerBlock), stream, args);
}

struct FlattenArgs {
  TableView from;
  Buffer flat;
  size_t alignment;
  ScaleAdd scale_add;
};

SW_KERNEL(flatten_kernel, FlattenArgs, 4) {
  if (warp_index() >= args.from.pieces) return;
  const auto [piece, values, offset] = locate(args.from);
  const Buffer into = args.flat.slice(offset, piece.count);
  const size_t end = piece.first + piece.count;
  const size_t whole =
      for_the_warp([&, entry = piece.entry] { return args.from.entries[entry].tensor.count; });
  const bool pads = !args.scale_add.accumulate && end == whole;
  convert_piece(values, into, args.scale_add);
  if (!pads) return;
  const Buffer padding = into.slice(piece.count, round_up(end, args.alignment) - end);
  for (size_t i = lane_index(); i < padding.bytes(); i += kWarp) {
    static_cast<uint8_t*>(padding.data)[i] = 0;
  }
}

struct ReduceArgs {
  TableView into;
  PeerBufferArray sources;
  PeerBufferArray copies;
  ScaleAdd scale_add;
  NormKind measure;
  double* norms;
  void* carry;
  EncodedRows addends;
  EncodedBuffer records;
};

// As scale_add_into, for a sum in bf16, and returns it as rounded. Unless the carry is null, its
// `carried` values are added too, and it gets what the rounding leaves.
template <class At>
SW_ELEMENT Pack<At::kWidth> round_into(Pack<At::kWidth> pack, const Raw<At::kWidth>& old,
                                       const Raw<At::kWidth>& carried, ScaleAdd scale_add, void* to,
                                       void* carry, At at) {
  const Pack<At::kWidth> addend = decode(old);
  Pack<At::kWidth> rest = decode(carried);
  for (int i = 0; i < At::kWidth; ++i) {
    pack[i] *= scale_add.scale;
    if (scale_add.accumulate) pack[i] += addend[i];
    if (carry != nullptr) pack[i] += rest[i];
  }
  const Raw<At::kWidth> raw = encode(pack, Dtype::kBF16);
  const Pack<At::kWidth> rounded = decode(raw);
  store(raw, to, at);
  for (int i = 0; i < At::kWidth; ++i) rest[i] = pack[i] - rounded[i];
  if (carry != nullptr) store(rest, {carry, 0, Dtype::kBF16}, at);
  return rounded;
}

// Sums a piece of a source and of the encoded addends, and calls use(quad, sum, load(quad)).
template <class Load, class Use>
SW_ELEMENT void walk_decoded_sums(const ReduceArgs& args, size_t offset, size_t count,
                                  const Load& load, const Use& use) {
  const bool has_source = args.sources.count() > 0;
  const ConstBuffer source{args.sources.slice(0, offset, 0).data, count, Dtype::kF32};
  const EncodedRows addends = args.addends.from(offset);
  const auto fetch_row = [&](size_t row, Quad at) {
    return fetch_record(addends.row(row, 0).data, addends.codec, at, row < addends.rows);
  };
  const auto load_all = [&](Quad at) {
    return RawPair{RawPair{fetch(source, at, has_source), fetch_row(0, at)}, load(at)};
  };
  walk_quads<4>(count, load_all, [&](Quad at, const auto& raws) {
    Pack<kQuad> sum = decode(raws.first.first);
    RawRecord next = raws.first.second;
#pragma unroll 1
    for (size_t row = 0; row < addends.rows; ++row) {
      const RawRecord record = next;
      next = fetch_row(row + 1, at);
      const Pack<kQuad> addend = decode_quad(record, addends.codec, at);
      for (int e = 0; e < kQuad; ++e)
        sum[e] = has_source || row > 0 ? sum[e] + addend[e] : addend[e];
    }
    use(at, sum, raws.second);
  });
}

// In place of a number of sources that are loaded at a time: the reduction has a codec.
constexpr int kWithCodec = 0;

// Reduces the pieces of one block, and leaves their norm. It loads kBatch sources at a time.
template <int kBatch, Dtype kTo>
SW_ELEMENT void reduce_block_of(const ReduceArgs& args, size_t block) {
  NormAccumulator accumulator(args.measure);
  if (warp_index(block) < args.into.pieces) {
    const Located located = locate(args.into, block);
    const Buffer into{located.values.data, located.values.count, kTo};
    const size_t offset = located.flat_offset;
    const bool carries = kTo == Dtype::kBF16 && args.carry != nullptr;
    const Buffer carry{carries ? element(args.carry, offset, kTo) : nullptr, into.count, kTo};
    const auto load_old = [&](auto at) {
      return RawPair{fetch(into, at, args.scale_add.accumulate), fetch(carry, at, carries)};
    };
    const auto add = [&](auto at, const auto& sum, const auto& raws) {
      const auto& [old, carried] = raws;
      const auto result = kTo == Dtype::kF32 ? scale_add_into(sum, old, args.scale_add, into, at)
                                             : round_into(sum, old, carried, args.scale_add,
                                                          into.data, carry.data, at);
      store_each(result, args.copies, offset, at);
      accumulator.add(result);
    };
    if constexpr (kBatch == kWithCodec) {
      walk_decoded_sums(args, offset, into.count, load_old, add);
    } else {
      const bool all_aligned = aligned(into.data, carry.data) && args.sources.aligned_at(offset) &&
                               args.copies.aligned_at(offset);
      const auto load = [&](auto at) {
        return RawPair{fetch_batch<kBatch>(args.sources, 0, offset, at), load_old(at)};
      };
      walk<2>(into.count, all_aligned, load, [&](auto at, const auto& raws) {
        add(at, combine_packs(Op::kSum, raws.first, args.sources, offset, at), raws.second);
      });
    }
  }
  if (args.measure == NormKind::kNone) return;
  const double norm = accumulator.block_norm();
  if (threadIdx.x == 0) args.norms[block] = norm;
}

template <Dtype kTo>
SW_KERNEL(reduce_kernel, ReduceArgs, 3) {
  reduce_block_of<1, kTo>(args, blockIdx.x);
}

// Reduces sources on other GPUs, where a link is the limit. It has one block for each SM, so that
// the backward pass can run beside it, and each block has many more loads in flight.
template <Dtype kTo>
SW_KERNEL(remote_reduce_kernel, ReduceArgs, 2) {
#pragma unroll 1
  for (size_t block = blockIdx.x; block * kPiecesPerBlock < args.into.pieces; block += gridDim.x) {
    reduce_block_of<4, kTo>(args, block);
  }
}

template <Dtype kTo>
SW_KERNEL(decode_and_reduce_kernel, ReduceArgs, 2) {
  reduce_block_of<kWithCodec, kTo>(args, blockIdx.x);
}

SW_KERNEL(reduce_and_encode_kernel, ReduceArgs, 3) {
  if (warp_index() >= args.into.pieces) return;
  const Located piece = locate(args.into);
  const EncodedBuffer records = args.records.slice(piece.flat_offset, piece.values.count);
  walk_decoded_sums(
      args, piece.flat_offset, records.count, [](Quad /*at*/) { return 0; },
      [&](Quad at, const Pack<kQuad>& sum, int /*nothing*/) { encode_quad(sum, records, at); });
}

template <Dtype kTo>
void launch_reduction(const Device& device, size_t blocks, bool is_remote, const ReduceArgs& args,
                      Stream stream) {
  if (args.records.count > 0) return launch<reduce_and_encode_kernel>(device, blocks, stream, args);
  if (args.addends.rows > 0) {
    return launch<decode_and_reduce_kernel<kTo>>(device, blocks, stream, args);
  }
  if (!is_remote) return launch<reduce_kernel<kTo>>(device, blocks, stream, args);
  launch<remote_reduce_kernel<kTo>>(device, std::min(blocks, kSms), stream, args);
}

struct UnflattenArgs {
  TableView into;
  ConstBuffer flat;
  ScaleAdd scale_add;
};

SW_KERNEL(unflatten_kernel, UnflattenArgs, 4) {
  if (warp_index() >= args.into.pieces) return;
  const auto [piece, values, offset] = locate(args.into);
  convert_piece(args.flat.slice(offset, piece.count), values, args.scale_add);
}

}  // namespace

void CudaKernels::convert(ConstBuffer from, Buffer to, ScaleAdd scale_add, Stream stream) {
  const Conversion conversion{from, to, scale_add.accumulate};
  launch_conversions<kFewTensors>(device(), {&conversion, 1}, scale_add.scale, stream);
}

void CudaKernels::convert_each(std::span<const Conversion> conversions, Stream stream) {
  while (conversions.size() > kFewTensors) {
    const size_t count = std::min<size_t>(conversions.size(), kManyTensors);
    launch_conversions<kManyTensors>(device(), conversions.first(count), 1, stream);
    conversions = conversions.subspan(count);
  }
  launch_conversions<kFewTensors>(device(), conversions, 1, stream);
}

void CudaKernels::flatten(const TensorTable& from, Buffer flat, size_t alignment,
                          ScaleAdd scale_add, Stream stream) {
  launch<flatten_kernel>(device(), block_count(from), stream,
                         FlattenArgs{from.view(), flat, alignment, scale_add});
}

void CudaKernels::reduce(const Reduction& r, Stream stream) {
  const NormKind kind = r.measure.kind();
  if (r.sources.data.size() == 1 && r.copies.data.empty() && kind == NormKind::kNone &&
      r.carry == nullptr && !r.has_codec()) {
    const UnflattenArgs args{r.into.view(), {r.sources.data[0], 0, r.sources.dtype}, r.scale_add};
    return launch<unflatten_kernel>(device(), block_count(r.into), stream, args);
  }
  const bool fused = kind != NormKind::kOther;
  const ReduceArgs args{.into = r.into.view(),
                        .sources = PeerBufferArray(r.sources),
                        .copies = PeerBufferArray(r.copies),
                        .scale_add = r.scale_add,
                        .measure = fused ? kind : NormKind::kNone,
                        .norms = r.measure.norms,
                        .carry = r.carry,
                        .addends = r.sources.addends,
                        .records = r.records};
  const bool rounds = !r.into.entries().empty() && r.into.entries()[0].tensor.dtype == Dtype::kBF16;
  const auto run = rounds ? launch_reduction<Dtype::kBF16> : launch_reduction<Dtype::kF32>;
  run(device(), block_count(r.into), r.sources.is_on_other_gpus, args, stream);
  if (!fused) measure(r.into, r.measure, stream);
}

}  // namespace shardwise::cuda
