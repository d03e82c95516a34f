#include "nccl/connections.hpp"

#include <algorithm>

#include "runtime/report.hpp"

namespace gpusim::nccl {
namespace {

// The sizes of one channel's buffers between H100s, from NCCL 2.28's transport/p2p.cc and nvls.cc.
constexpr size_t kSenderBytes = size_t{2} << 20;
constexpr size_t kReceiverBytes = size_t{10} << 20;
constexpr size_t kNvlsBytesPerRank = size_t{2} << 20;
constexpr int kMaxNvlsChannels = 16;
constexpr int kRanksOnASwitch = 8;

// NCCL chooses an algorithm by the size of each call. These thresholds are the simulator's own.
constexpr size_t kMostBytesForTree = size_t{64} << 10;
constexpr size_t kLeastBytesForNvls = size_t{1} << 20;

Link counterpart(Link link) {
  if (link == Link::kSend) return Link::kReceive;
  return link == Link::kReceive ? Link::kSend : link;
}

}  // namespace

// As in ncclTransportP2pSetup, a group's peers first exchange addresses, and then meet once more.
// So one slow peer holds up the second phase with all the others.
bool Connections::connect(std::span<const Request> requests) {
  for (const int phase : {1, 2}) {
    bool all_are_there = true;
    for (const Request& request : requests) {
      for (const auto& [link, peer] : ends_of(request)) {
        allocate({link, link == Link::kSend || link == Link::kReceive ? peer : rank_});
        std::atomic<int>& own = segment_.phase(link, rank_, peer);
        own = std::max<int>(own, phase);
        all_are_there &= segment_.phase(counterpart(link), peer, rank_) >= phase;
      }
    }
    if (!all_are_there) return false;
  }
  return true;
}

void Connections::free_memory() {
  for (const auto& [end, allocation] : memory_) {
    if (allocation != nullptr) AddressSpace::instance().release(*allocation);
  }
}

std::vector<Connections::End> Connections::ends_of(const Request& request) const {
  const Kind kind = request.kind;
  std::vector<End> ends;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const bool to_root = peer == request.root;
    const bool is_root = rank_ == request.root;
    const bool sends = kind == Kind::kAlltoAll || (kind == Kind::kScatter && is_root) ||
                       ((kind == Kind::kSend || kind == Kind::kGather) && to_root);
    const bool receives = kind == Kind::kAlltoAll || (kind == Kind::kGather && is_root) ||
                          ((kind == Kind::kRecv || kind == Kind::kScatter) && to_root);
    if (sends) ends.emplace_back(Link::kSend, peer);
    if (receives) ends.emplace_back(Link::kReceive, peer);
    if (kind <= Kind::kBroadcast) ends.emplace_back(algorithm_of(request), peer);
  }
  return ends;
}

Link Connections::algorithm_of(const Request& request) const {
  const bool is_all_reduce = request.kind == Kind::kAllReduce;
  if (is_all_reduce && request.bytes() <= kMostBytesForTree) return Link::kTree;
  const bool has_root = request.kind == Kind::kReduce || request.kind == Kind::kBroadcast;
  const size_t bytes = request.bytes() * (is_all_reduce ? 1 : size_);
  return !has_root && size_ > 2 && bytes >= kLeastBytesForNvls ? Link::kNvls : Link::kRing;
}

size_t Connections::bytes_of(Link link) const {
  if (link == Link::kSend) return channels_ * kSenderBytes;
  if (link == Link::kReceive) return channels_ * kReceiverBytes;
  if (link == Link::kNvls) {
    return kNvlsBytesPerRank * std::min(channels_, kMaxNvlsChannels) *
           std::min(size_, kRanksOnASwitch);
  }
  return channels_ * (kSenderBytes + kReceiverBytes);
}

void Connections::allocate(End end) {
  if (end.first == Link::kTree && size_ == 2) end.first = Link::kRing;  // They share their buffers.
  AllocationPtr& allocation = memory_[end];
  if (allocation != nullptr) return;
  const size_t bytes = bytes_of(end.first);
  allocation = AddressSpace::instance().allocate(MemoryKind::kDevice, device_, bytes);
  report::count(report::Call::kMalloc, "NCCL connection", bytes);
}

}  // namespace gpusim::nccl
