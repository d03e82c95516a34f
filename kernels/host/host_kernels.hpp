// The kernels on the host, and how their work is divided among the threads of a pool.
#pragma once

#include "core/host/host_device.hpp"
#include "kernels/host/loops.hpp"

namespace shardwise::host {

std::shared_ptr<Kernels> make_kernels(const std::shared_ptr<HostDevice>& device);

// Runs a whole combination on the pool's threads, and returns when it is done.
void combine(ThreadPool& pool, const Combination& combination);

// The unit of work of a thread, and the block of a norm, in elements.
constexpr size_t kPieceSize = 32768;

// Calls body(first, count) over `count` elements of `element_bytes` of traffic each.
template <class Body>
void for_each_range(ThreadPool& pool, size_t count, size_t element_bytes, const Body& body) {
  pool.for_each(divide_up(count, kPieceSize), count * element_bytes, [&](size_t piece) {
    const size_t first = piece * kPieceSize;
    body(first, std::min(kPieceSize, count - first));
  });
}

}  // namespace shardwise::host
