// Collectives on CUDA buffers, over NCCL.
//
// NCCL rounds a 16-bit sum after each addition, loses NaN in a minimum or maximum, and wraps the
// sum behind an integer average. For those it only moves the slices, as many bytes as its ring
// would, and our kernel combines them in rank order.
#include "comm/nccl/session.hpp"

namespace shardwise {
namespace nccl {
namespace {

ncclDataType_t nccl_type(Dtype dtype) {
  constexpr std::array kTypes = {ncclFloat64, ncclFloat32, ncclFloat16, ncclBfloat16,
                                 ncclInt64,   ncclInt32,   ncclUint8};
  return kTypes.at(static_cast<size_t>(dtype));
}

// An average is a sum that we divide afterwards: NCCL would round 1 / size to the element type.
ncclRedOp_t nccl_op(Op op) {
  constexpr std::array kOps = {ncclSum, ncclSum, ncclProd, ncclMin, ncclMax};
  return kOps.at(static_cast<size_t>(op));
}

bool nccl_reduces_well(Dtype dtype, Op op) {
  if (is_integer(dtype)) return op != Op::kAvg;
  return size_of(dtype) >= 4 && op != Op::kMin && op != Op::kMax;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Membership& membership, const HostLink& host, Kernels& kernels)
      : rank_(membership.rank),
        size_(membership.size),
        kernels_(kernels),
        device_(kernels.device()),
        staging_(device_.allocate(kGpuStagingBytes)),
        session_(membership, host, device_.index()) {}

  void run(const Collective& call, Stream stream) override {
    if (call.kind == Kind::kBarrier) {
      void* token = staging_.data();
      return native({{Kind::kAllReduce, Dtype::kU8, Op::kMax, 0, 1}, token, token}, stream);
    }
    if (call.count == 0) return;
    if (call.pattern().reduces && !nccl_reduces_well(call.dtype, call.op)) {
      return reduce_ourselves(call, stream);
    }
    if (call.pattern().reduces || call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast) {
      return native(call, stream);
    }
    move_slices(call, stream);
  }

  void exchange(const Exchange& e, Stream stream) override {
    swap([&](int peer) { return peer == e.to ? e.send : ConstBuffer{}; },
         [&](int peer) { return peer == e.from ? e.recv : Buffer{}; }, stream);
  }

  Memory allocate(size_t bytes) override { return device_.allocate(bytes); }

  void reserve_sources(ConstBuffer flat) override {
    if (!nccl_reduces_well(flat.dtype, Op::kSum) && flat.bytes() > staging_.bytes()) {
      staging_ = device_.allocate(flat.bytes());
    }
  }

  Flats open_sources(Buffer flat, const std::string& /*label*/, Stream stream) override {
    const size_t count = flat.count / size_;
    const auto slice = [&](int rank) { return flat.slice(rank * count, count); };
    if (!nccl_reduces_well(flat.dtype, Op::kSum)) return collect(slice, stream);
    native({{Kind::kReduceScatter, flat.dtype, Op::kSum, 0, count}, flat.data, slice(rank_).data},
           stream);
    return {{slice(rank_).data}, flat.dtype};
  }

  void close_destinations(Buffer flat, const std::string& /*label*/, Stream stream) override {
    run(all_gather_in_place(flat, rank_, size_), stream);
  }

  void check() override { session_.check(); }
  void abort() override { session_.abort(); }

 private:
  using Outgoing = std::function<ConstBuffer(int peer)>;
  using Incoming = std::function<Buffer(int peer)>;

  void native(const Collective& c, Stream stream) {
    session_.launch(stream, [&](ncclComm_t comm, const Session::Note& note) {
      const ncclDataType_t type = nccl_type(c.dtype);
      const ncclRedOp_t op = nccl_op(c.op);
      cudaStream_t on = cuda::native(stream);
      switch (c.kind) {
        case Kind::kAllReduce:
          return note(ncclAllReduce(c.send, c.recv, c.count, type, op, comm, on));
        case Kind::kReduceScatter:
          return note(ncclReduceScatter(c.send, c.recv, c.count, type, op, comm, on));
        case Kind::kReduce:
          return note(ncclReduce(c.send, c.receives(rank_) ? c.recv : nullptr, c.count, type, op,
                                 c.root, comm, on));
        case Kind::kAllGather:
          return note(ncclAllGather(c.send, c.recv, c.count, type, comm, on));
        default:
          return note(ncclBroadcast(c.sends(rank_) ? c.send : c.recv, c.recv, c.count, type, c.root,
                                    comm, on));
      }
    });
    if (c.op == Op::kAvg && c.receives(rank_)) {
      kernels_.combine({{&c.recv, 1}, {&c.recv, 1}, c.count, c.dtype, c.op, size_}, stream);
    }
  }

  // Sends and receives at once with every peer. An empty buffer means nothing.
  void swap(const Outgoing& outgoing, const Incoming& incoming, Stream stream) {
    const Buffer own = incoming(rank_);
    device_.copy(own.data, outgoing(rank_).data, own.bytes(), stream);
    session_.launch(stream, [&](ncclComm_t comm, const Session::Note& note) {
      cudaStream_t on = cuda::native(stream);
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank_) continue;
        const ConstBuffer out = outgoing(peer);
        const Buffer in = incoming(peer);
        if (out.count > 0)
          note(ncclSend(out.data, out.count, nccl_type(out.dtype), peer, comm, on));
        if (in.count > 0) note(ncclRecv(in.data, in.count, nccl_type(in.dtype), peer, comm, on));
      }
    });
  }

  // Sends each peer its part, and returns every rank's part for us, evenly spaced in staging_.
  Flats collect(const Outgoing& outgoing, Stream stream) {
    const ConstBuffer own = outgoing(rank_);
    Flats parts{{}, own.dtype};
    for (int peer = 0; peer < size_; ++peer) {
      parts.data.push_back(staging_.data() + peer * round_up(own.bytes(), 16));
    }
    swap(
        outgoing,
        [&](int peer) {
          return Buffer{parts.data[peer], own.count, own.dtype};
        },
        stream);
    return parts;
  }

  // The elements of each rank that staging_ holds at once.
  size_t chunk_count(Dtype dtype) const {
    return kGpuStagingBytes / size_ / 16 * 16 / size_of(dtype);
  }

  // Gather, scatter and all-to-all, which NCCL has had only since 2.28.
  void move_slices(const Collective& call, Stream stream) {
    const bool staged = call.kind == Kind::kAllToAll && call.send == call.recv;
    const size_t chunk = staged ? chunk_count(call.dtype) : call.count;
    for (size_t first = 0; first < call.count; first += chunk) {
      const size_t count = std::min(chunk, call.count - first);
      const auto outgoing = [&](int peer) { return call.outgoing(rank_, peer, first, count); };
      const auto incoming = [&](int peer) { return call.incoming(rank_, peer, first, count); };
      if (!staged) return swap(outgoing, incoming, stream);
      const Flats parts = collect(outgoing, stream);
      for (int peer = 0; peer < size_; ++peer) {
        device_.copy(incoming(peer).data, parts.data[peer], incoming(peer).bytes(), stream);
      }
    }
  }

  // Each rank collects and combines one slice. Unless that is all it is to get, it then sends it
  // on.
  void reduce_ourselves(const Collective& call, Stream stream) {
    const bool scatters = call.kind == Kind::kReduceScatter;
    const size_t total = scatters ? call.count * size_ : call.count;
    const size_t each = scatters ? call.count : round_up(divide_up(total, size_), 16);
    const size_t chunk = chunk_count(call.dtype);
    for (size_t first = 0; first < each; first += chunk) {
      const auto part = [&](const void* data, int rank) {
        const size_t start = std::min(rank * each + first, total);
        return Buffer{element(data, start, call.dtype),
                      std::min({chunk, each - first, total - start}), call.dtype};
      };
      const Flats parts = collect([&](int peer) { return part(call.send, peer); }, stream);
      Buffer result = part(call.recv, rank_);
      if (scatters) result.data = element(call.recv, first, call.dtype);
      if (!call.receives(rank_)) result.data = parts.data[0];
      kernels_.combine({parts.data, {&result.data, 1}, result.count, call.dtype, call.op, size_},
                       stream);
      if (scatters) continue;
      swap([&](int peer) { return call.receives(peer) ? result : Buffer{}; },
           [&](int peer) { return call.receives(rank_) ? part(call.recv, peer) : Buffer{}; },
           stream);
    }
  }

  int rank_;
  int size_;
  Kernels& kernels_;
  Device& device_;
  Memory staging_;
  Session session_;
};

}  // namespace
}  // namespace nccl

void shardwise_connect_nccl(const Membership& membership, const HostLink& host, Kernels& kernels,
                            std::shared_ptr<Transport>& transport) {
  transport = std::make_shared<nccl::NcclTransport>(membership, host, kernels);
}

void shardwise_nccl_version(std::string& version) {
  int code = 0;
  ncclGetVersion(&code);
  version = cat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

}  // namespace shardwise
