#include "core/host/private_view.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "core/host/pages.hpp"

namespace shardwise {
namespace {

// It has 8 bytes for each page of the address space. See proc_pid_pagemap(5).
constexpr const char* kPageTable = "/proc/self/pagemap";

// Before Linux 6.11 a shared huge page is not marked as shared, which costs only time.
bool is_private_copy(uint64_t entry) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  constexpr uint64_t kShared = uint64_t{1} << 61;
  return (entry & kPresentOrSwapped) != 0 && (entry & kShared) == 0;
}

}  // namespace

bool PrivateView::is_free() {
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return false;
  }
  constexpr int kStrict = 2;
  int overcommit = 0;
  std::ifstream("/proc/sys/vm/overcommit_memory") >> overcommit;
  return overcommit != kStrict;
}

PrivateView::PrivateView(Memory mapping)
    : mapping_(std::move(mapping)), page_table_(open(kPageTable, O_RDONLY | O_CLOEXEC)) {
  if (!page_table_) fail_system(cat("open ", kPageTable));
}

Buffer PrivateView::pages_of(ConstBuffer range) const {
  const size_t offset = static_cast<const std::byte*>(range.data) - data();
  const size_t first = offset / page_bytes() * page_bytes();
  return {data() + first, round_up(offset + range.bytes(), page_bytes()) - first};
}

bool PrivateView::may_differ(ConstBuffer range) const {
  const Buffer pages = pages_of(range);
  std::vector<uint64_t> entries(pages.count / page_bytes());
  const auto bytes = static_cast<ssize_t>(entries.size() * sizeof(uint64_t));
  const auto position = reinterpret_cast<uintptr_t>(pages.data) / page_bytes() * sizeof(uint64_t);
  return pread(page_table_.get(), entries.data(), bytes, static_cast<off_t>(position)) != bytes ||
         std::ranges::any_of(entries, is_private_copy);
}

// mlockall makes a private copy of every page, and keeps it from being dropped.
void PrivateView::reset(ConstBuffer range) const {
  if (!may_differ(range)) return;
  const Buffer pages = pages_of(range);
  munlock(pages.data, pages.count);
  if (madvise(pages.data, pages.count, MADV_DONTNEED) != 0) fail_system("drop private pages");
}

void PrivateView::detach(ConstBuffer range) const {
  const Buffer pages = pages_of(range);
  for (size_t offset = 0; offset < pages.count; offset += page_bytes()) {
    volatile std::byte& first = *element(pages.data, offset, Dtype::kU8);
    const std::byte value = first;
    first = value;
  }
}

}  // namespace shardwise
