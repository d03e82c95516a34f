// Ranks only ever read each other's data. Each block has one range of every slice, and staging of
// its own, so it depends only on the peers' blocks of the same number. A round is:
//
//     copy to staging, unless peers can read the buffer; meet; read; meet
//
// With N ranks and B bytes to each, a reduce-scatter or an all-gather reads (N - 1) B from peers.
// An all-reduce reads as much in one shot, or 2 (N - 1) B / N in two, with one more meeting.
#include "comm/p2p/kernels.hpp"

#include "comm/p2p/combine.cuh"
#include "comm/p2p/meeting.cuh"

namespace shardwise::p2p {
namespace {

using namespace shardwise::cuda;

constexpr size_t kOneShotBytes = 256 << 10;
constexpr size_t kBytesForABlock = 8 << 10;
// In elements. Ranges start at multiples of it, so that they stay aligned and fill their warps.
constexpr size_t kGrain = kTile;
// A send and a receive make progress together, so their blocks must fit on the GPU together.
constexpr size_t kMaxBlocksOfALeg = 8;

size_t blocks_for(size_t bytes, size_t most) {
  return std::clamp<size_t>(bytes / kBytesForABlock, 1, most);
}

SW_HOST_DEVICE uint32_t everyone(const Team& team) { return (1U << team.size) - 1; }

struct Range {
  size_t first;
  size_t end;
};

SW_ELEMENT Range share_of(size_t count, unsigned block, unsigned blocks) {
  const size_t each = round_up(divide_up(count, blocks), kGrain);
  return {min(block * each, count), min((block + 1) * each, count)};
}

// Deals `count` elements out to the block's warps.
template <class Step>
SW_ELEMENT void for_each_piece(size_t count, const Step& step) {
  const size_t each =
      min(round_up(divide_up(count, kPiecesPerBlock), kGrain), size_t{kMaxPieceSize});
  for (size_t first = threadIdx.x / kWarp * each; first < count; first += kPiecesPerBlock * each) {
    step(Piece{0, first, min(each, count - first)});
  }
}

__device__ __noinline__ void copy(ConstBuffer from, void* to) {
  if (from.data == to) return;
  for_each_piece(from.count, [&](Piece piece) {
    copy_piece(from.slice(piece.first, piece.count), element(to, piece.first, from.dtype));
  });
}

// As FlatArray, for addresses that a kernel has found itself.
struct Places {
  const std::byte* const* bases;
  int size;
  Dtype type;

  SW_ELEMENT int count() const { return size; }
  SW_ELEMENT Dtype dtype() const { return type; }
  SW_ELEMENT Buffer slice(int k, size_t first, size_t count) const {
    return {element(bases[k], first, type), count, type};
  }
  // Pieces start at multiples of kGrain.
  SW_ELEMENT bool aligned_at(size_t /*offset*/) const {
    bool all = true;
    for (int k = 0; k < size; ++k) all &= aligned(bases[k]);
    return all;
  }
};

struct FenceArgs {
  Team team;
  uint32_t fingerprint;
};

SW_KERNEL(fence_kernel, FenceArgs) {
  __shared__ Offer unused[kMaxP2pRanks];
  meet(args.team, {Channel::kCollective, 0, everyone(args.team), args.fingerprint}, {}, unused);
}

struct CollectiveArgs {
  Team team;
  uint32_t fingerprint;
  Offers offers;
  const void* send;
  void* recv;
  Dtype dtype;
  Op op;
  // The elements of a slice, and of all of `send`, whose last slices may be short.
  size_t count;
  size_t total;
  // A bit for each rank.
  uint32_t senders;
  bool receives;
  bool reduces;
  bool sliced_send;
  bool sliced_recv;
  bool takes_two_shots;
};

template <class Combiner>
SW_KERNEL(collective_kernel, CollectiveArgs, 2) {
  __shared__ Offer offers[kMaxP2pRanks];
  __shared__ const std::byte* inputs[kMaxP2pRanks];
  __shared__ const std::byte* results[2];
  const Team& team = args.team;
  const int rank = team.rank;
  const Dtype dtype = args.dtype;
  const auto meet_all = [&] {
    return meet(team, {Channel::kCollective, blockIdx.x, everyone(team), args.fingerprint},
                args.offers.to[threadIdx.x % kMaxP2pRanks], offers);
  };
  const bool stages = !args.offers.to[rank].is_direct;
  const int slices = args.sliced_send ? team.size : 1;
  const int own_slice = args.sliced_send ? rank : 0;
  const size_t chunk = kBlockStagingBytes / slices / size_of(dtype) / kGrain * kGrain;
  const auto staged = [&](int owner, int slice) {
    return element(team.staging(owner, blockIdx.x), slice * chunk, dtype);
  };

  for (Range range = share_of(args.count, blockIdx.x, gridDim.x); range.first < range.end;) {
    size_t length = min(chunk, range.end - range.first);
    const auto part = [&](const void* whole, int slice) {
      const size_t first = slice * args.count + range.first;
      const size_t left = args.takes_two_shots ? args.total - min(first, args.total) : length;
      return Buffer{element(whole, first, dtype), min(length, left), dtype};
    };
    for (int slice = 0; stages && slice < slices; ++slice) {
      if (!args.sliced_send || slice != rank) copy(part(args.send, slice), staged(rank, slice));
    }
    if (!meet_all()) return;

    const int peer = threadIdx.x;
    const bool is_direct = peer >= team.size || offers[peer].is_direct;
    if (peer < team.size) {
      const void* input = peer == rank ? args.send : offers[peer].input;
      inputs[peer] = peer == rank || is_direct
                         ? static_cast<std::byte*>(part(input, own_slice).data)
                         : staged(peer, own_slice);
    }
    if (peer == 0) {
      results[0] = static_cast<std::byte*>(part(args.recv, args.sliced_recv ? rank : 0).data);
      results[1] = staged(rank, rank);
    }
    if (__syncthreads_and(is_direct)) length = range.end - range.first;

    if (args.reduces && args.receives) {
      const Places sources{inputs, team.size, dtype};
      const Places sums{results, args.takes_two_shots && stages ? 2 : 1, dtype};
      for_each_piece(part(args.send, own_slice).count, [&](Piece piece) {
        Combiner::combine(sources, sums, piece, args.op, team.size);
      });
    }
    if (args.takes_two_shots && !meet_all()) return;
    // Each rank starts with another peer, so that all links are in use.
    for (int k = 0; args.receives && (!args.reduces || args.takes_two_shots) && k < team.size;
         ++k) {
      const int from = (rank + k) % team.size;
      if ((args.senders >> from & 1) == 0 || (args.takes_two_shots && from == rank)) continue;
      const Buffer to = part(args.recv, args.sliced_recv ? from : 0);
      const void* source = !args.takes_two_shots    ? inputs[from]
                           : offers[from].is_direct ? part(offers[from].result, from).data
                                                    : staged(from, from);
      copy({source, to.count, dtype}, to.data);
    }
    if (!meet_all()) return;
    range.first += length;
  }
}

struct Leg {
  Buffer buffer;
  int peer;
  unsigned blocks;
  uint32_t fingerprint;
};

struct ExchangeArgs {
  Team team;
  Leg send;
  Leg receive;
  Offer offer;
};

SW_KERNEL(exchange_kernel, ExchangeArgs) {
  __shared__ Offer offers[kMaxP2pRanks];
  const bool sends = blockIdx.x < args.send.blocks;
  const Leg& leg = sends ? args.send : args.receive;
  const unsigned block = sends ? blockIdx.x : blockIdx.x - args.send.blocks;
  const Meeting meeting{sends ? Channel::kSend : Channel::kReceive, block, 1U << leg.peer,
                        leg.fingerprint};
  std::byte* staging = args.team.staging(sends ? args.team.rank : leg.peer, block);
  const size_t chunk = kBlockStagingBytes / size_of(leg.buffer.dtype);

  Range range = share_of(leg.buffer.count, block, leg.blocks);
  do {
    const Buffer part = leg.buffer.slice(range.first, min(chunk, range.end - range.first));
    if (sends && !args.offer.is_direct) copy(part, staging);
    if (!meet(args.team, meeting, args.offer, offers)) return;
    if (!sends) {
      const Offer& offer = offers[leg.peer];
      const void* from = offer.is_direct ? element(offer.input, range.first, part.dtype) : staging;
      copy({from, part.count, part.dtype}, part.data);
    }
    if (!meet(args.team, meeting, args.offer, offers)) return;
    range.first += part.count;
  } while (range.first < range.end);
}

Leg leg_of(ConstBuffer buffer, int peer) {
  if (peer == Exchange::kNobody) return {};
  const uint64_t print = buffer.count * 8 + static_cast<uint64_t>(buffer.dtype);
  return {{const_cast<void*>(buffer.data), buffer.count, buffer.dtype},
          peer,
          static_cast<unsigned>(blocks_for(buffer.bytes(), kMaxBlocksOfALeg)),
          static_cast<uint32_t>(print ^ print >> 32)};
}

}  // namespace

void fence(const Team& team, uint32_t fingerprint, Stream stream) {
  launch<fence_kernel>(1, stream, FenceArgs{team, fingerprint});
}

bool takes_two_shots(const Signature& call) {
  return call.kind == Kind::kAllReduce && call.bytes() > kOneShotBytes;
}

void collective(const Team& team, const Collective& call, uint32_t fingerprint,
                const Offers& offers, Stream stream) {
  const Pattern& pattern = call.pattern();
  const bool two_shots = takes_two_shots(call);
  const CollectiveArgs args{
      team,
      fingerprint,
      offers,
      call.send,
      call.recv,
      call.dtype,
      call.op,
      two_shots ? round_up(divide_up(call.count, team.size), kGrain) : call.count,
      call.count,
      pattern.root_sends ? 1U << call.root : everyone(team),
      call.receives(team.rank),
      pattern.reduces,
      pattern.sliced_send || two_shots,
      pattern.sliced_recv || two_shots,
      two_shots};
  const size_t blocks = blocks_for(args.count * size_of(call.dtype), team.max_blocks);
  with_combiner(pattern.reduces ? call.dtype : Dtype::kF32, call.op, [&]<class Combiner>() {
    launch<collective_kernel<Combiner>>(blocks, stream, args);
  });
}

void exchange(const Team& team, const Exchange& exchange, const Offer& offer, Stream stream) {
  const ExchangeArgs args{team, leg_of(exchange.send, exchange.to),
                          leg_of(exchange.recv, exchange.from), offer};
  launch<exchange_kernel>(args.send.blocks + args.receive.blocks, stream, args);
}

}  // namespace shardwise::p2p
