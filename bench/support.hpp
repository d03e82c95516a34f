#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

namespace shardwise::bench {

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Page-aligned, in huge pages if the system allows, for us and for every peer alike.
inline std::shared_ptr<char> allocate(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(data), [bytes](void* old) { munmap(old, bytes); }};
}

}  // namespace shardwise::bench
