// The p2p collectives, sends and receives. A rank only ever reads its peers' data, and writes its
// own. Each block has one range of every slice, and its own part of the staging buffer, so it
// depends only on the peers' blocks of the same number. A block works in rounds:
//
//   1. Copy a chunk to staging, unless peers can read the caller's buffer directly.
//   2. Barrier: every rank's chunk is ready.
//   3. Read the peers' chunks, and reduce or copy them into the result.
//   4. Barrier: every rank has read, so the chunk may be overwritten.
//
// If no rank stages, one round covers the whole range. The last barrier means that no peer touches
// a rank's memory once its stream has drained.
//
// With N ranks and B bytes to each, a reduce-scatter or an all-gather reads (N - 1) B from peers. A
// small all-reduce reads as much, in *one shot*. A large one takes *two shots*: each rank reduces
// one slice and, after one more barrier, gathers the others. That reads 2 (N - 1) B / N.
#include "comm/p2p/kernels.hpp"

#include <deque>
#include <map>

#include "comm/p2p/barrier.cuh"
#include "comm/p2p/combine.cuh"

namespace shardwise::p2p {
namespace {

using namespace shardwise::cuda;

constexpr size_t kOneShotBytes = 256 << 10;
constexpr size_t kBytesPerBlock = 8 << 10;
// Ranges start at multiples of this many elements, so that they stay aligned and fill their warps.
constexpr size_t kGrain = kTile;

size_t blocks_for(size_t bytes, size_t most) {
  return std::clamp<size_t>(bytes / kBytesPerBlock, 1, most);
}

SW_HOST_DEVICE uint32_t all_ranks_mask(const DeviceComm& comm) { return (1U << comm.size) - 1; }

struct Range {
  size_t first;
  size_t end;
};

// Returns the range of `count` elements that one of `blocks` blocks handles.
SW_ELEMENT Range range_of(size_t count, unsigned block, unsigned blocks) {
  const size_t each = round_up(divide_up(count, blocks), kGrain);
  return {min(block * each, count), min((block + 1) * each, count)};
}

// Divides `count` elements among the block's warps, and calls `step` for each piece of this warp's.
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

// A list of buffers with the interface of PeerBufferArray, for addresses that a kernel finds
// itself.
struct AddressList {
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
  DeviceComm comm;
  uint32_t fingerprint;
};

SW_KERNEL(fence_kernel, FenceArgs) {
  __shared__ Location unused[kMaxP2pRanks];
  block_barrier(args.comm, {Channel::kCollective, 0, all_ranks_mask(args.comm), args.fingerprint},
                {}, unused);
}

struct CollectiveArgs {
  DeviceComm comm;
  uint32_t fingerprint;
  Locations locations;
  const void* send;
  void* recv;
  Dtype dtype;
  Arithmetic arithmetic;
  // The elements of a slice, and of all of `send`, whose last slices may be short.
  size_t count;
  size_t total;
  // A bit for each rank that sends.
  uint32_t senders;
  bool receives;
  bool reduces;
  bool sliced_send;
  bool sliced_recv;
  bool takes_two_shots;
};

template <class Combiner>
SW_KERNEL(collective_kernel, CollectiveArgs, 2) {
  __shared__ Location locations[kMaxP2pRanks];
  __shared__ const std::byte* inputs[kMaxP2pRanks];
  __shared__ const std::byte* results[2];
  const DeviceComm& comm = args.comm;
  const int rank = comm.rank;
  const Dtype dtype = args.dtype;
  const auto sync_all = [&] {
    return block_barrier(comm,
                         {Channel::kCollective, blockIdx.x, all_ranks_mask(comm), args.fingerprint},
                         args.locations.to[threadIdx.x % kMaxP2pRanks], locations);
  };
  const bool stages = !args.locations.to[rank].is_direct;
  const int slices = args.sliced_send ? comm.size : 1;
  const int own_slice = args.sliced_send ? rank : 0;
  const size_t chunk = kBlockStagingBytes / slices / size_of(dtype) / kGrain * kGrain;
  const auto staged = [&](int owner, int slice) {
    return element(comm.staging(owner, blockIdx.x), slice * chunk, dtype);
  };

  for (Range range = range_of(args.count, blockIdx.x, gridDim.x); range.first < range.end;) {
    size_t length = min(chunk, range.end - range.first);
    const auto part = [&](const void* whole, int slice) {
      const size_t first = slice * args.count + range.first;
      const size_t left = args.takes_two_shots ? args.total - min(first, args.total) : length;
      return Buffer{element(whole, first, dtype), min(length, left), dtype};
    };
    // Stage this rank's input. Its own slice is read in place.
    for (int slice = 0; stages && slice < slices; ++slice) {
      if (!args.sliced_send || slice != rank) copy(part(args.send, slice), staged(rank, slice));
    }
    if (!sync_all()) return;

    // Thread p works out where to read peer p's input.
    const int peer = threadIdx.x;
    const bool is_direct = peer >= comm.size || locations[peer].is_direct;
    if (peer < comm.size) {
      const void* input = peer == rank ? args.send : locations[peer].input;
      inputs[peer] = peer == rank || is_direct
                         ? static_cast<std::byte*>(part(input, own_slice).data)
                         : staged(peer, own_slice);
    }
    if (peer == 0) {
      results[0] = static_cast<std::byte*>(part(args.recv, args.sliced_recv ? rank : 0).data);
      results[1] = staged(rank, rank);
    }
    if (__syncthreads_and(is_direct)) length = range.end - range.first;

    // Reduce. With two shots the sum also goes to staging, if peers cannot read the result.
    if (args.reduces && args.receives) {
      const AddressList sources{inputs, comm.size, dtype};
      const AddressList sums{results, args.takes_two_shots && stages ? 2 : 1, dtype};
      for_each_piece(part(args.send, own_slice).count, [&](Piece piece) {
        Combiner::combine(sources, sums, piece, args.arithmetic);
      });
    }
    if (args.takes_two_shots && !sync_all()) return;
    // Gather. Each rank starts with another peer, so that all links are in use.
    const bool gathers = args.receives && (!args.reduces || args.takes_two_shots);
    for (int k = 0; gathers && k < comm.size; ++k) {
      const int from = (rank + k) % comm.size;
      if ((args.senders >> from & 1) == 0 || (args.takes_two_shots && from == rank)) continue;
      const Buffer to = part(args.recv, args.sliced_recv ? from : 0);
      const void* source = !args.takes_two_shots       ? inputs[from]
                           : locations[from].is_direct ? part(locations[from].result, from).data
                                                       : staged(from, from);
      copy({source, to.count, dtype}, to.data);
    }
    if (!sync_all()) return;
    range.first += length;
  }
}

// The most messages of one launch, whose arguments must stay under 4 KiB.
constexpr size_t kMaxMessages = 64;

struct Message {
  void* data;
  size_t count;
  // Where the receiver can read a send directly, or null.
  const std::byte* as_peer_sees;
  uint32_t fingerprint;
  Dtype dtype;
  uint8_t blocks;
};

// The messages to one peer, or from one peer. They run in order, on blocks of their own.
struct Side {
  bool sends;
  uint8_t peer;
  uint8_t first_message;
  uint8_t end_message;
  uint8_t first_block;
  // The first of the sender's staging buffers that this side uses.
  uint8_t first_staging;
};

struct ExchangeArgs {
  DeviceComm comm;
  Message messages[kMaxMessages];
  Side sides[2 * kMaxP2pRanks];
  int side_count;
};

// Runs all sides at once, so none waits for another. The receiver does the copying.
SW_KERNEL(exchange_kernel, ExchangeArgs) {
  __shared__ Location locations[kMaxP2pRanks];
  int index = args.side_count - 1;
  while (args.sides[index].first_block > blockIdx.x) --index;
  const Side& side = args.sides[index];
  const unsigned block = blockIdx.x - side.first_block;
  std::byte* staging =
      args.comm.staging(side.sends ? args.comm.rank : side.peer, side.first_staging + block);

  for (int m = side.first_message; m < side.end_message; ++m) {
    const Message& message = args.messages[m];
    if (block >= message.blocks) continue;
    const Barrier barrier{side.sends ? Channel::kSend : Channel::kReceive, block, 1U << side.peer,
                          message.fingerprint};
    const Location own{message.as_peer_sees != nullptr, message.as_peer_sees, nullptr};
    const size_t chunk = kBlockStagingBytes / size_of(message.dtype);
    Range range = range_of(message.count, block, message.blocks);
    do {
      const Buffer part{element(message.data, range.first, message.dtype),
                        min(chunk, range.end - range.first), message.dtype};
      if (side.sends && !own.is_direct) copy(part, staging);
      if (!block_barrier(args.comm, barrier, own, locations)) return;
      if (!side.sends) {
        const Location& theirs = locations[side.peer];
        const void* from =
            theirs.is_direct ? element(theirs.input, range.first, part.dtype) : staging;
        copy({from, part.count, part.dtype}, part.data);
      }
      if (!block_barrier(args.comm, barrier, own, locations)) return;
      range.first += part.count;
    } while (range.first < range.end);
  }
}

Message message_of(const DeviceComm& comm, const LocatedTransfer& located) {
  const Buffer& buffer = located.transfer.buffer;
  const uint64_t hash = buffer.count * 16 + static_cast<uint64_t>(buffer.dtype);
  return {.data = buffer.data,
          .count = buffer.count,
          .as_peer_sees = located.as_peer_sees,
          .fingerprint = static_cast<uint32_t>(hash ^ hash >> 32),
          .dtype = buffer.dtype,
          .blocks = static_cast<uint8_t>(blocks_for(buffer.bytes(), comm.blocks_per_side))};
}

}  // namespace

void fence(const DeviceComm& comm, uint32_t fingerprint, Stream stream) {
  launch<fence_kernel>(1, stream, FenceArgs{comm, fingerprint});
}

bool takes_two_shots(const Signature& call) {
  return call.kind == Kind::kAllReduce && call.bytes() > kOneShotBytes;
}

void collective(const DeviceComm& comm, const Collective& call, uint32_t fingerprint,
                const Locations& locations, Stream stream) {
  const Pattern& pattern = call.pattern();
  const bool two_shots = takes_two_shots(call);
  const CollectiveArgs args{
      .comm = comm,
      .fingerprint = fingerprint,
      .locations = locations,
      .send = call.send,
      .recv = call.recv,
      .dtype = call.dtype,
      .arithmetic = {call.op, comm.size, call.scale},
      .count = two_shots ? round_up(divide_up(call.count, comm.size), kGrain) : call.count,
      .total = call.count,
      .senders = pattern.root_sends ? 1U << call.root : all_ranks_mask(comm),
      .receives = call.receives(comm.rank),
      .reduces = pattern.reduces,
      .sliced_send = pattern.sliced_send || two_shots,
      .sliced_recv = pattern.sliced_recv || two_shots,
      .takes_two_shots = two_shots};
  const size_t blocks = blocks_for(args.count * size_of(call.dtype), comm.max_blocks);
  if (!pattern.reduces || is_trainable(call.dtype)) {
    launch<collective_kernel<FloatCombiner>>(blocks, stream, args);
  } else {
    launch<collective_kernel<PlainCombiner>>(blocks, stream, args);
  }
}

// If the messages need several launches, every side gets its turn in each.
void exchange(const DeviceComm& comm, std::span<const LocatedTransfer> transfers, Stream stream) {
  std::map<std::pair<bool, int>, std::deque<Message>> sides;
  for (const LocatedTransfer& each : transfers) {
    sides[{each.transfer.is_send, each.transfer.peer}].push_back(message_of(comm, each));
  }
  for (size_t left = transfers.size(); left > 0;) {
    const size_t most = left <= kMaxMessages ? left : kMaxMessages / sides.size();
    ExchangeArgs args{.comm = comm, .messages = {}, .sides = {}, .side_count = 0};
    uint8_t messages = 0;
    uint8_t blocks = 0;
    for (auto& [key, queue] : sides) {
      const auto [sends, peer] = key;
      const int distance = ((sends ? peer - comm.rank : comm.rank - peer) + comm.size) % comm.size;
      Side& side = args.sides[args.side_count++];
      side = {.sends = sends,
              .peer = static_cast<uint8_t>(peer),
              .first_message = messages,
              .end_message = messages,
              .first_block = blocks,
              .first_staging = static_cast<uint8_t>((distance - 1) * comm.staging_per_peer)};
      for (size_t i = 0; i < most && !queue.empty(); ++i, --left, queue.pop_front()) {
        args.messages[side.end_message++] = queue.front();
        blocks = std::max<uint8_t>(blocks, side.first_block + queue.front().blocks);
      }
      messages = side.end_message;
    }
    launch<exchange_kernel>(blocks, stream, args);
    std::erase_if(sides, [](const auto& side) { return side.second.empty(); });
  }
}

}  // namespace shardwise::p2p
