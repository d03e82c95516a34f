// The p2p transport: collectives between the GPUs of one machine, by Shardwise's own kernels on
// each other's memory. Its windows are the peers' own memory, and opening or closing one is a
// kernel that only runs a barrier.
#include <atomic>

#include "comm/p2p/heap.hpp"
#include "comm/p2p/kernels.hpp"
#include "core/cuda/runtime.hpp"
#include "core/hash.hpp"

namespace shardwise {
namespace p2p {
namespace {

uint32_t fingerprint32(const std::string& text) {
  const uint64_t hash = fingerprint(text);
  return static_cast<uint32_t>(hash ^ hash >> 32);
}

uint64_t nanoseconds(double seconds) { return static_cast<uint64_t>(std::min(seconds, 1e9) * 1e9); }

class P2pTransport final : public Transport {
 public:
  P2pTransport(const Membership& membership, const HostLink& host, Device& device)
      : rank_(membership.rank),
        size_(membership.size),
        has_tagged_messages_(membership.workload == Workload::kAny),
        health_(host.health),
        device_(device),
        heap_(membership, host, device) {}

  // Maps the signal pads, and runs the self-check. Collective. It returns early if another rank has
  // failed to map memory.
  void start() {
    std::byte* pad = heap_.allocate(kGpuStagingBytes);
    if (pad == nullptr) return;
    std::byte* tagged_pad = nullptr;
    if (has_tagged_messages_) {
      tagged_pad = heap_.allocate(sizeof(SignalPad) + kMaxBlocksPerSide * kBlockStagingBytes);
      if (tagged_pad == nullptr) return;
    }
    const cuda::OnDevice scope(device_.index());
    int sms = 1;
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device_.index());
    // Ranks may share a GPU, and then all their blocks must fit on it, two on an SM.
    comm_.max_blocks = std::clamp(2 * std::ranges::min(heap_.share(sms)) / size_, 1, kMaxBlocks);
    // An exchange may have two sides for every peer, whose blocks must all run at once.
    comm_.blocks_per_side =
        std::clamp(std::max(comm_.max_blocks, kMaxBlocks / 2) / (size_ - 1), 1, kMaxBlocksPerSide);
    comm_.staging_per_peer = comm_.blocks_per_side;
    host_flags_ = device_.allocate_pinned(sizeof(HostFlags));
    comm_.host_flags = host_flags_.data<HostFlags>();
    set_pads(comm_, pad);
    comm_.timeout_nanoseconds = nanoseconds(std::min(timeouts::kP2pSelfCheck, health_.timeout()));
    check_self();
    comm_.timeout_nanoseconds = nanoseconds(health_.timeout() + timeouts::kP2pKernelExtra);
    if (tagged_pad == nullptr) return;
    // Tagged messages run one at a time, so all peers share their staging buffers.
    tagged_ = comm_;
    tagged_.blocks_per_side = kMaxBlocksPerSide;
    tagged_.staging_per_peer = 0;
    set_pads(tagged_, tagged_pad);
  }

  void run(const Collective& call, Stream stream) override {
    if (call.kind == Kind::kBarrier) return fence(cat("barrier ", call.label), stream);
    if (call.count == 0) return;
    const cuda::OnDevice scope(device_.index());
    const uint32_t hash = fingerprint32(call.describe() + call.label);
    collective(comm_, call, hash, locations_for(call), stream);
  }

  void exchange(const Exchange& exchange, Stream stream) override {
    std::vector<LocatedTransfer> transfers;
    for (const Transfer& transfer : exchange.transfers) {
      if (transfer.buffer.count == 0) continue;
      const auto seen = transfer.is_send ? heap_.as_others_see(transfer.buffer) : std::nullopt;
      transfers.push_back({transfer, seen ? (*seen)[transfer.peer] : nullptr});
    }
    const cuda::OnDevice scope(device_.index());
    p2p::exchange(comm_, transfers, stream);
  }

  // It always stages, since another thread may be changing the heap.
  void run_tagged(const Transfer& transfer, Stream stream) override {
    const cuda::OnDevice scope(device_.index());
    const LocatedTransfer staged{transfer};
    p2p::exchange(tagged_, {&staged, 1}, stream);
  }

  Memory allocate(size_t bytes) override {
    std::byte* data = heap_.allocate(bytes);
    return data != nullptr ? heap_.hold(data, bytes) : Memory();
  }
  bool maps_peers() const override { return true; }
  std::byte* counterpart(const void* data, int rank) const override {
    return heap_.counterparts(data)[rank];
  }
  void discard(std::byte* data) override { heap_.free(data); }

  // Gathers with the copy engines, which leaves all SMs to the caller's kernels.
  void gather(std::span<const Collective> calls, Stream stream) override {
    const Collective& first = calls.front();
    // Every rank's shards are ready.
    fence_on({first.send, first.count, first.dtype}, first.label, stream);
    for (const Collective& call : calls) {
      const ByRank shards = heap_.counterparts(call.send);
      for (int k = 0; k < size_; ++k) {
        const int from = (rank_ + k) % size_;
        device_.copy(element(call.recv, from * call.count, call.dtype), shards[from], call.bytes(),
                     stream);
      }
    }
    fence("the end of a gather", stream);  // Every rank has read ours.
  }

  PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) override {
    fence_on(flat, label, stream);  // Every rank's values are ready.
    if (flat.count == 0) return {std::vector<void*>(size_), flat.dtype};
    const ByRank slices = heap_.counterparts(flat.slice(flat.count / size_ * rank_, 0).data);
    return {{slices.begin(), slices.begin() + size_}, flat.dtype, true};
  }

  void close_sources(Stream stream) override {
    fence("the end of a reduction", stream);  // Every rank has read ours.
  }

  PeerBuffers open_destinations(Buffer flat, const std::string& label, Stream stream) override {
    // The slices are those of the sources. Here the fence shows that no rank reads the old values.
    PeerBuffers peers = open_sources(flat, label, stream);
    peers.data.erase(peers.data.begin() + rank_);
    return peers;
  }

  void close_destinations(Buffer /*flat*/, const std::string& /*label*/, Stream stream) override {
    fence("the end of a publication", stream);  // Every rank's writes have landed.
  }

  void check() override {
    abort_on_error([this] {
      health_.check();
      for (int peer = 0; peer < size_; ++peer) raise_any_fault(peer);
    });
  }

  void abort() override { std::atomic_ref(comm_.host_flags->is_aborted).store(1); }

 private:
  void set_pads(DeviceComm& comm, std::byte* pad) const {
    std::ranges::transform(heap_.counterparts(pad), comm.pads,
                           [](std::byte* base) { return reinterpret_cast<SignalPad*>(base); });
  }

  void fence(const std::string& label, Stream stream) {
    const cuda::OnDevice scope(device_.index());
    p2p::fence(comm_, fingerprint32(label), stream);
  }

  // Runs a barrier that also compares where `buffer` is. A rank reads its peers at the offset that
  // it uses itself, and ranks that replay different graphs may use different ones.
  void fence_on(ConstBuffer buffer, const std::string& label, Stream stream) {
    fence(cat(label, ", ", buffer.bytes(), " bytes at ",
              buffer.count > 0 ? heap_.name_of(buffer.data) : ""),
          stream);
  }

  // Decides whether peers can read this rank's buffers directly, or the kernel must stage them.
  Locations locations_for(const Collective& call) const {
    const Pattern& pattern = call.pattern();
    const bool is_read = call.sends(rank_) && !(pattern.root_receives && call.root == rank_);
    const bool two_shots = takes_two_shots(call);
    const bool is_overwritten_while_read =
        call.send == call.recv && !two_shots &&
        (call.kind == Kind::kAllReduce || call.kind == Kind::kAllToAll);
    const auto input = heap_.as_others_see(
        {call.send, call.count * (pattern.sliced_send ? size_ : 1), call.dtype});
    const auto result =
        two_shots ? heap_.as_others_see({call.recv, call.count, call.dtype}) : input;

    Locations locations{};
    for (int peer = 0; peer < size_; ++peer) {
      locations.to[peer] = input && result && !is_overwritten_while_read
                               ? Location{true, (*input)[peer], (*result)[peer]}
                               : Location{!is_read, nullptr, nullptr};
    }
    return locations;
  }

  Fault fault_with(int peer) const {
    return static_cast<Fault>(std::atomic_ref(comm_.host_flags->faults[peer]).load());
  }

  void raise_any_fault(int peer) {
    if (fault_with(peer) == Fault::kNone) return;
    if (fault_with(peer) == Fault::kTimeout) health_.raise_timeout({peer}, "a kernel");
    // The hosts' comparison can name both calls, so it gets time to report the mismatch first.
    for (const Deadline grace(timeouts::kP2pMismatchGrace); !grace.passed();) {
      sleep_seconds(timeouts::kP2pMismatchPoll);
      health_.check();
    }
    health_.raise(Status::kMismatch,
                  cat("the GPUs of rank ", rank_, " and rank ", peer, " are in different calls. ",
                      "Every rank must make the same calls, and launch the same graphs, in the ",
                      "same order."));
  }

  // Throws kUnavailable unless two sums and a gather give the right values. Some machines claim
  // peer access, and then lose or garble what crosses between GPUs.
  void check_self() {
    constexpr size_t kCount = 256;
    const auto unit = [](size_t i) { return static_cast<int32_t>(i % kCount + 1); };
    std::vector<int32_t> values(kCount * size_);
    for (size_t i = 0; i < kCount; ++i) values[i] = unit(i) << rank_;
    check_values_ = device_.allocate_copy(values);
    const Memory& memory = check_values_;
    const Owner stream = device_.make_stream();
    const std::unique_ptr<Event> end = device_.make_event();
    // The second sum reads the same addresses again, and the copy engines then pass on the result.
    for (int round = 0; round < 2; ++round) {
      run({{Kind::kAllReduce, Dtype::kI32, Op::kSum, 0, kCount}, memory.data(), memory.data()},
          {stream.get()});
    }
    std::byte* staging = comm_.staging(rank_, 0);
    device_.copy(staging, memory.data(), kCount * sizeof(int32_t), {stream.get()});
    const Collective spread{
        {Kind::kAllGather, Dtype::kI32, Op::kSum, 0, kCount}, staging, memory.data()};
    gather({&spread, 1}, {stream.get()});
    end->record({stream.get()});
    PeerWatch watch(health_, PeerWatch::Leavers::kHaveDoneTheirPart);
    abort_on_error([&] {
      while (!end->wait(timeouts::kP2pSelfCheckPoll)) {
        watch.check(all_ranks(size_), [] { return "sw_comm_create"; });
      }
    });

    device_.copy_now(values.data(), memory.data(), memory.bytes());
    for (int peer = 0; peer < size_; ++peer) {
      if (fault_with(peer) == Fault::kNone) continue;
      fail(Status::kUnavailable, "the self-check got no signal from the GPU of rank ", peer);
    }
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] == unit(i) * ((1 << size_) - 1) * size_) continue;
      fail(Status::kUnavailable, "the self-check has read wrong values from another GPU");
    }
  }

  int rank_;
  int size_;
  bool has_tagged_messages_;
  HealthMonitor& health_;
  Device& device_;
  Memory host_flags_;
  // The self-check's buffer. It is kept, since freeing it would wait for all work on the GPU, which
  // may be waiting for this rank.
  Memory check_values_;
  Heap heap_;
  DeviceComm comm_{.rank = rank_, .size = size_};
  // The same with signal pads and staging buffers of its own, for tagged messages.
  DeviceComm tagged_ = comm_;
};

}  // namespace
}  // namespace p2p

void shardwise_connect_p2p(const Membership& membership, const HostLink& host, Device& device,
                           std::shared_ptr<Transport>& transport) {
  const auto made = std::make_shared<p2p::P2pTransport>(membership, host, device);
  transport = made;  // If `start` throws, this lives until all ranks know of that.
  made->start();
}

}  // namespace shardwise
