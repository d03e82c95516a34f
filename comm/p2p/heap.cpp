// Shares GPU memory between the ranks' processes, and frees it only when no peer maps it.
#include "comm/p2p/heap.hpp"

#include <list>
#include <mutex>

#include "core/cuda/runtime.hpp"

namespace shardwise::p2p {
namespace {

// An IPC handle shares whole pages of this size.
constexpr size_t kPageBytes = size_t{2} << 20;

// What a rank tells its peers of a new allocation.
struct Export {
  bool is_valid;
  cudaIpcMemHandle_t handle;
  std::array<char, 32> bus;
};

// Throws if `gpu` has no peer access to the other GPU. One that this process cannot see may still
// be reachable, which only opening its memory shows.
void check_access(int gpu, const Export& other, int peer) {
  int index = -1;
  int can_access = 1;
  if (cudaDeviceGetByPCIBusId(&index, other.bus.data()) != cudaSuccess) {
    cudaGetLastError();
  } else if (index != gpu) {
    cuda::check(cudaDeviceCanAccessPeer(&can_access, gpu, index), "ask about peer access");
  }
  if (can_access != 0) return;
  fail(Status::kUnavailable, "GPU ", gpu, " has no peer access to GPU ", index, " of rank ", peer);
}

std::byte* has_left_of(std::byte* pad) { return pad + offsetof(SignalPad, has_left); }

// The memory of a destroyed heap, which is kept for as long as peers may have it mapped.
struct RetiredHeap {
  std::vector<SharedMemory> memory;
  std::byte* pad;
  std::vector<int> peers;

  bool is_unused(Device& device) {
    std::array<uint8_t, kMaxP2pRanks> has_left{};
    device.copy_now(has_left.data(), has_left_of(pad), has_left.size());
    std::erase_if(peers, [&](int peer) { return has_left[peer] != 0; });
    return peers.empty();
  }
};

// Never destroyed, since CUDA may be gone by then.
std::mutex retired_mutex;
std::list<RetiredHeap>& retired_heaps = *new std::list<RetiredHeap>;

void free_retired_heaps(Device& device) {
  const std::lock_guard lock(retired_mutex);
  retired_heaps.remove_if([&](RetiredHeap& retired) { return retired.is_unused(device); });
}

}  // namespace

Heap::Heap(const Membership& membership, const HostLink& host, Device& device)
    : rank_(membership.rank), size_(membership.size), host_(host), device_(device) {}

// `leave` fails only if the GPU is lost, and then its memory is gone too.
Heap::~Heap() {
  if (pad_ != nullptr) despite_errors([this] { leave(); });
}

// Unmaps the peers' memory, tells them so through their pads, and waits briefly for them to do the
// same. If they have not, this rank's memory is retired, and a later allocation frees it.
void Heap::leave() {
  const cuda::OnDevice scope(device_.index());
  RetiredHeap retired{.memory = {}, .pad = pad_, .peers = all_ranks(size_)};
  const auto is_gone = [&](int peer) { return peer == rank_ || host_.health.exit_of(peer); };
  for (auto& [data, allocation] : allocations_) {
    if (data != pad_) unmap(allocation);
    retired.memory.push_back(std::move(allocation.own));
  }
  Allocation& pads = allocations_.at(pad_);
  const uint8_t yes = 1;
  for (int peer = 0; peer < size_; ++peer) {
    const std::optional<PeerExit> gone = host_.health.exit_of(peer);
    if (peer == rank_ || (gone && !gone->is_orderly)) continue;
    device_.copy_now(has_left_of(pads.peers[peer]) + rank_, &yes, 1);
  }
  unmap(pads);

  try {
    for (const Deadline deadline(timeouts::kP2pUnmap); !deadline.passed();) {
      std::erase_if(retired.peers, is_gone);
      if (retired.is_unused(device_)) return;
      host_.health.check();
      sleep_seconds(timeouts::kP2pUnmapPoll);
    }
  } catch (const Error&) {
    // After a failure nothing waits for other ranks.
  }
  const std::lock_guard lock(retired_mutex);
  retired_heaps.push_back(std::move(retired));
}

std::byte* Heap::allocate(size_t bytes) {
  const cuda::OnDevice scope(device_.index());
  Allocation made;
  std::exception_ptr failure;
  const auto succeeds = [&](const auto& step) {
    try {
      step();
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return !failure;
  };

  Export own{};
  own.is_valid = succeeds([&] {
    // Freeing waits for all work on the GPU, which making a communicator must not.
    if (pad_ != nullptr) free_retired_heaps(device_);
    made.own = SharedMemory(device_.allocate(round_up(bytes, kPageBytes)));
    cuda::check(cudaIpcGetMemHandle(&own.handle, made.own.data()), "share GPU memory");
    cuda::check(cudaDeviceGetPCIBusId(own.bus.data(), own.bus.size(), device_.index()),
                "identify a GPU");
  });
  const std::vector<Export> exports = share(own);
  if (std::ranges::all_of(exports, &Export::is_valid)) {
    succeeds([&] {
      for (int peer = 0; peer < size_; ++peer) {
        void* mapped = made.own.data();
        if (peer != rank_) {
          check_access(device_.index(), exports[peer], peer);
          cuda::check(
              cudaIpcOpenMemHandle(&mapped, exports[peer].handle, cudaIpcMemLazyEnablePeerAccess),
              cat("map the GPU memory of rank ", peer, ", which must be another process"));
        }
        made.peers[peer] = static_cast<std::byte*>(mapped);
      }
    });
  }

  const std::vector<ByRank> views = share(made.peers);
  for (int peer = 0; peer < size_; ++peer) made.own_at_peers[peer] = views[peer][rank_];
  if (std::ranges::any_of(views, [&](const ByRank& view) { return view[size_ - 1] == nullptr; })) {
    unmap(made);
    share(char{});  // No rank frees its part before all have unmapped it.
    if (failure) std::rethrow_exception(failure);
    return nullptr;
  }
  std::byte* data = made.own.data();
  made.number = ++allocation_count_;
  allocations_[data] = std::move(made);
  if (pad_ == nullptr) pad_ = data;
  return data;
}

void Heap::free(std::byte* data) {
  const cuda::OnDevice scope(device_.index());
  unmap(allocations_.at(data));
  share(char{});
  allocations_.erase(data);
}

void Heap::unmap(Allocation& allocation) const {
  for (int peer = 0; peer < size_; ++peer) {
    std::byte* mapped = std::exchange(allocation.peers[peer], nullptr);
    if (peer != rank_ && mapped != nullptr) cudaIpcCloseMemHandle(mapped);
  }
}

const Heap::Allocation* Heap::find(ConstBuffer buffer) const {
  std::byte* data = element(buffer.data, 0, buffer.dtype);
  const auto after = allocations_.upper_bound(data);
  if (after == allocations_.begin()) return nullptr;
  const Allocation& allocation = std::prev(after)->second;
  const size_t offset = data - allocation.own.data();
  return offset + buffer.bytes() <= allocation.own.bytes() ? &allocation : nullptr;
}

std::string Heap::name_of(const void* data) const {
  const Allocation* allocation = find({data});
  if (allocation == nullptr) return "nowhere";
  return cat(allocation->number, "+", static_cast<const std::byte*>(data) - allocation->own.data());
}

std::optional<ByRank> Heap::translate(ConstBuffer buffer, ByRank Allocation::*bases) const {
  const Allocation* allocation = find(buffer);
  if (allocation == nullptr) return std::nullopt;
  const size_t offset = static_cast<const std::byte*>(buffer.data) - allocation->own.data();
  ByRank addresses = allocation->*bases;
  for (int peer = 0; peer < size_; ++peer) addresses[peer] += offset;
  return addresses;
}

}  // namespace shardwise::p2p
