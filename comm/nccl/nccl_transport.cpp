// Collectives on CUDA buffers, over NCCL.
//
// NCCL makes a connection at its first use. That takes GPU memory, and blocks the host until the
// peer makes its call, which can deadlock a program that is right on any other transport. So the
// constructor makes the connections, by running small calls of each kind.
//
// Reductions are always NCCL's own rings and trees, in a wider format if need be. Sends and
// receives need a connection with every peer, so they have a second NCCL communicator with fewer
// channels. The Communicator runs one call at a time, so the two never overlap. Tagged messages do
// run beside those calls, and have a third. Its two ends launch together, so it can connect late.
#include "comm/nccl/encoded_sums.hpp"
#include "comm/nccl/levels.hpp"
#include "comm/nccl/memory.hpp"
#include "comm/nccl/nonblocking_comm.hpp"
#include "comm/nccl/reduce_format.hpp"

namespace shardwise {
namespace nccl {
namespace {

// With more ranks, connecting all pairs would take too long, and a pair connects at its first use.
constexpr int kMaxRanksConnectedAtOnce = 64;

bool takes_two_levels(const Membership& membership) {
  const Machines* machines = membership.machines;
  return membership.workload == Workload::kEngine && machines != nullptr &&
         machines->are_equally_large() &&
         has_two_levels(machines->count(), membership.size / machines->count());
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Membership& membership, const HostLink& host, Kernels& kernels)
      : rank_(membership.rank),
        size_(membership.size),
        device_(kernels.device()),
        staging_(device_.allocate(kGpuStagingBytes)),
        handshake_bytes_(device_.allocate(size_)),
        setup_stream_(device_.make_stream()),
        is_connected_(size_) {
    const auto make = [&](const NonBlockingComm::Options& options) {
      auto comm = std::make_shared<NonBlockingComm>(membership, host, device_, options);
      comms_.push_back(comm.get());
      return comm;
    };
    // With two levels, the communicator of all ranks is left with the small and the rare calls.
    const bool has_levels = takes_two_levels(membership);
    const int channels = collective_channels(has_levels ? Workload::kLight : membership.workload);
    const bool connects_pairs = membership.workload == Workload::kAny;
    messages_ = collectives_ = make({.channels = channels});
    if (connects_pairs) {
      const int fewer = message_channels(size_);
      if (fewer != channels) messages_ = make({.channels = fewer});
      tagged_ = make({.channels = fewer, .purpose = "a tagged message"});
    }
    connect_collectives(*collectives_);
    if (has_levels) {
      two_levels_.emplace(membership, host, device_);
      for (NonBlockingComm* level : two_levels_->comms()) {
        comms_.push_back(level);
        connect_collectives(*level);
      }
    }
    if (membership.compress != Codec::kNone) {
      encoded_sums_.emplace(membership, host, kernels,
                            has_levels ? &two_levels_->inside() : nullptr,
                            Buffer{staging_.data(), staging_.bytes()});
      comms_.push_back(&encoded_sums_->across());
      if (NonBlockingComm* inside = encoded_sums_->own_inside()) {
        comms_.push_back(inside);
        connect_collectives(*inside);
      }
    }
    is_connected_[rank_] = true;
    if (connects_pairs && size_ <= kMaxRanksConnectedAtOnce) {
      connect_peers(all_ranks(size_));
      messages_->finish(setup_stream());
    }
  }

  void run(const Collective& call, Stream stream) override {
    if (call.kind == Kind::kBarrier) {
      void* token = staging_.data();
      return collectives_->run({{Kind::kAllReduce, Dtype::kU8, Op::kMax, 0, 1}, token, token},
                               stream);
    }
    if (call.count == 0) return;
    if (call.pattern().reduces) return reduce(call, stream);
    if (call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast) {
      return collectives_->run(call, stream);
    }
    move_slices(call, stream);
  }

  void gather(std::span<const Collective> calls, Stream stream) override {
    if (!two_levels_) return collectives_->run(calls, stream);
    std::vector<Buffer> wholes;
    for (const Collective& call : calls) {
      wholes.push_back({call.recv, call.count * size_, call.dtype});
      device_.copy(element(call.recv, rank_ * call.count, call.dtype), call.send, call.bytes(),
                   stream);
    }
    two_levels_->all_gather(wholes, stream);
  }

  void exchange(const Exchange& exchange, Stream stream) override {
    send_and_receive(exchange.transfers, stream);
  }

  void run_tagged(const Transfer& transfer, Stream stream) override {
    tagged_->exchange({&transfer, 1}, stream);
  }

  Memory allocate(size_t bytes) override { return device_.allocate(bytes); }
  bool has_local_windows() const override { return true; }

  void reserve_sources(size_t count) override {
    const WideningSizes sizes(count, size_);
    widened_ = device_.allocate(sizes.chunk_bytes);
    sums_ = device_.allocate(sizes.sum_bytes);
  }

  void reserve_addends(size_t count) override {
    if (encoded_sums_) encoded_sums_->reserve(count / size_);
  }

  PeerBuffers open_sources(Buffer flat, const std::string& /*label*/, Stream stream) override {
    const size_t count = flat.count / size_;
    const Signature sum{Kind::kReduceScatter, flat.dtype, Op::kSum, 0, count};
    const EncodedRows addends = encoded_sums_ ? encoded_sums_->addends() : EncodedRows{};
    if (flat.dtype == Dtype::kF32) {
      void* own = flat.slice(rank_ * count, count).data;
      sum_slices({sum, flat.data, own}, 0, stream);
      return {.data = {own}, .dtype = Dtype::kF32, .addends = addends};
    }
    encode_in_chunks({sum, flat.data}, widened_, stream, [&](size_t first, Collective chunk) {
      chunk.recv = sums_.data<float>() + first;
      sum_slices(chunk, first, stream);
    });
    return {.data = {sums_.data()}, .dtype = Dtype::kF32, .addends = addends};
  }

  void close_destinations(Buffer flat, const std::string& /*label*/, Stream stream) override {
    const Collective call = all_gather_in_place(flat, rank_, size_);
    if (call.count > 0) gather({&call, 1}, stream);
  }

  size_t bytes_for_machines() const override {
    const size_t encoded = encoded_sums_ ? encoded_sums_->bytes() : 0;
    if (!two_levels_) return encoded;
    const int local_ranks = two_levels_->local_ranks();
    const size_t all = connection_bytes(size_, Workload::kLight) +
                       connection_bytes(local_ranks, Workload::kEngine) +
                       connection_bytes(size_ / local_ranks, Workload::kEngine);
    return encoded + all - std::min(all, connection_bytes(size_, Workload::kEngine));
  }

  void check() override {
    abort_on_error([this] {
      for (NonBlockingComm* comm : comms_) comm->check();
    });
  }

  void abort() override {
    for (NonBlockingComm* comm : comms_) comm->abort();
  }

 private:
  Stream setup_stream() const { return {setup_stream_.get()}; }

  // Makes the collectives' connections, by running a call for each of NCCL's algorithms. NCCL
  // chooses by the kind and size of a call: a broadcast always takes the ring, small gathers may
  // take PAT, small all-reduces the tree, and large ones NVLS.
  void connect_collectives(NonBlockingComm& comm) {
    const auto warm_up = [&](Kind kind, size_t bytes) {
      const Signature call{kind, Dtype::kF32, Op::kSum, 0, bytes / sizeof(float)};
      comm.run({call, staging_.data(), staging_.data() + kGpuStagingBytes / 2}, setup_stream());
    };
    for (const Kind kind :
         {Kind::kBroadcast, Kind::kAllGather, Kind::kReduceScatter, Kind::kAllReduce}) {
      warm_up(kind, sizeof(float));
    }
    warm_up(Kind::kAllReduce, size_t{128} << 10);
    if (comm.size() > 2) warm_up(Kind::kAllReduce, size_t{4} << 20);
    comm.finish(setup_stream());
  }

  // Runs a reduce-scatter of a window, from element `first` of each slice on. It may overwrite the
  // input.
  void sum_slices(const Collective& call, size_t first, Stream stream) {
    if (!two_levels_ && !encoded_sums_) return collectives_->run(call, stream);
    const Buffer whole{const_cast<void*>(call.send), call.count * size_, call.dtype};
    encoded_sums_ ? encoded_sums_->reduce_scatter(whole, first, stream)
                  : two_levels_->reduce_scatter(whole, stream);
    device_.copy(call.recv, whole.slice(rank_ * call.count, 0).data, call.bytes(), stream);
  }

  // Connects to each of `peers` that is new, by exchanging a byte. Both directions are connected
  // together, so the two ends agree on it whichever of them sends first.
  void connect_peers(const std::vector<int>& peers) {
    std::vector<Transfer> handshakes;
    for (const int peer : peers) {
      if (is_connected_[peer]) continue;
      is_connected_[peer] = true;
      handshakes.push_back(Transfer::send({handshake_bytes_.data() + rank_, 1}, peer));
      handshakes.push_back(Transfer::receive({handshake_bytes_.data() + peer, 1}, peer));
    }
    if (!handshakes.empty()) messages_->exchange(handshakes, setup_stream());
  }

  void reduce(const Collective& call, Stream stream) {
    const cuda::OnDevice scope(device_.index());
    const ReduceFormat format(call);
    if (format.is_original()) {
      collectives_->run(call, stream);
      if ((call.op != Op::kAvg && call.scale == 1) || !call.receives(rank_)) return;
      return format.decode(call.recv, call.count, size_, call.recv, stream);
    }
    encode_in_chunks(call, staging_, stream, [&](size_t first, const Collective& chunk) {
      collectives_->run(chunk, stream);
      if (!call.receives(rank_)) return;
      format.decode(chunk.recv, chunk.count / format.words, size_,
                    element(call.recv, first, call.dtype), stream);
    });
  }

  // Encodes a reduction's input into `scratch`, one chunk at a time. For each chunk it gives `use`
  // the index of the first value, and the call that reduces the chunk in place.
  void encode_in_chunks(const Collective& call, const Memory& scratch, Stream stream,
                        const std::function<void(size_t first, const Collective&)>& use) {
    const cuda::OnDevice scope(device_.index());
    const ReduceFormat format(call);
    const bool scatters = call.kind == Kind::kReduceScatter;
    const size_t rows = scatters ? size_ : 1;
    const size_t chunk_count =
        scratch.bytes() / rows / format.bytes_per_value() / kBlockSize * kBlockSize;
    for (size_t first = 0; first < call.count; first += chunk_count) {
      const size_t count = std::min(chunk_count, call.count - first);
      format.encode(element(call.send, first, call.dtype), count, rows, call.count, scratch.data(),
                    stream);
      const size_t own_row = scatters ? rank_ * count * format.bytes_per_value() : 0;
      use(first, {{call.kind, format.dtype, format.carrier_op(), call.root, count * format.words},
                  scratch.data(),
                  scratch.data() + own_row});
    }
  }

  // Runs the transfers as one NCCL group. Empty buffers are skipped.
  void send_and_receive(std::vector<Transfer> transfers, Stream stream) {
    std::erase_if(transfers, [](const Transfer& each) { return each.buffer.count == 0; });
    if (transfers.empty()) return;
    std::vector<int> peers(transfers.size());
    std::ranges::transform(transfers, peers.begin(), &Transfer::peer);
    connect_peers(peers);
    messages_->exchange(transfers, stream);
  }

  // Runs a gather, a scatter or an all-to-all as sends and receives, since NCCL has had these calls
  // only since 2.28. An all-to-all in place receives into the staging buffer first.
  void move_slices(const Collective& call, Stream stream) {
    const bool is_staged = call.kind == Kind::kAllToAll && call.send == call.recv;
    const size_t bytes_per_peer = kGpuStagingBytes / size_ / 16 * 16;
    const size_t chunk_count = is_staged ? bytes_per_peer / size_of(call.dtype) : call.count;
    for (size_t first = 0; first < call.count; first += chunk_count) {
      const size_t count = std::min(chunk_count, call.count - first);
      const auto incoming = [&](int peer) { return call.incoming(rank_, peer, first, count); };
      const auto staged = [&](int peer) {
        return Buffer{staging_.data() + peer * bytes_per_peer, count, call.dtype};
      };
      std::vector<Transfer> transfers;
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank_) continue;
        transfers.push_back(Transfer::send(call.outgoing(rank_, peer, first, count), peer));
        transfers.push_back(Transfer::receive(is_staged ? staged(peer) : incoming(peer), peer));
      }
      device_.copy(incoming(rank_).data, call.outgoing(rank_, rank_, first, count).data,
                   incoming(rank_).bytes(), stream);
      send_and_receive(std::move(transfers), stream);
      for (int peer = 0; is_staged && peer < size_; ++peer) {
        if (peer == rank_) continue;
        device_.copy(incoming(peer).data, staged(peer).data, staged(peer).bytes(), stream);
      }
    }
  }

  int rank_;
  int size_;
  Device& device_;
  Memory staging_;
  Memory handshake_bytes_;
  // The buffers of a window on a 16-bit bucket: see WideningSizes.
  Memory widened_;
  Memory sums_;
  Owner setup_stream_;
  std::vector<bool> is_connected_;
  // These are the same NCCL communicator if both need the same number of channels.
  std::shared_ptr<NonBlockingComm> collectives_;
  std::shared_ptr<NonBlockingComm> messages_;
  // Null if the communicator has no tagged messages.
  std::shared_ptr<NonBlockingComm> tagged_;
  std::optional<Levels> two_levels_;
  std::optional<EncodedSums> encoded_sums_;
  // All the NCCL communicators above.
  std::vector<NonBlockingComm*> comms_;
};

}  // namespace
}  // namespace nccl

void shardwise_connect_nccl(const Membership& membership, const HostLink& host, Kernels& kernels,
                            std::shared_ptr<Transport>& transport) {
  transport = std::make_shared<nccl::NcclTransport>(membership, host, kernels);
}

void shardwise_nccl_version(std::string& version) { version = nccl::Library::get().version_text(); }

}  // namespace shardwise
