// A communicator's connections. As in NCCL, each is made by the first call that needs it. That call
// cannot be launched until the peer has made its own, and the connection takes device memory.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "memory/address_space.hpp"
#include "nccl/request.hpp"
#include "nccl/segment.hpp"

namespace gpusim::nccl {

// NCCL's choice on an H100, unless maxCTAs is lower.
inline constexpr int kMaxChannels = 32;

class Connections {
 public:
  Connections(const Segment& segment, int rank, int size, int device, int channels)
      : segment_(segment), rank_(rank), size_(size), device_(device), channels_(channels) {}

  // Advances the connections that a group needs, without blocking. Returns whether all are made.
  bool connect(std::span<const Request> requests);
  void free_memory();

 private:
  // A link and its peer. A collective's link has every other rank for a peer.
  using End = std::pair<Link, int>;

  std::vector<End> ends_of(const Request& request) const;
  Link algorithm_of(const Request& request) const;
  size_t bytes_of(Link link) const;
  void allocate(End end);

  const Segment& segment_;
  int rank_;
  int size_;
  int device_;
  int channels_;
  std::map<End, AllocationPtr> memory_;
};

}  // namespace gpusim::nccl
