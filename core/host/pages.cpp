#include "core/host/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

namespace shardwise {
namespace {

// MADV_POPULATE_WRITE of Linux 5.14 and MADV_COLLAPSE of 6.1, which older headers lack.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

}  // namespace

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

Buffer huge_pages_in(Buffer range) {
  const size_t skipped = -reinterpret_cast<uintptr_t>(range.data) % kHugePage;
  if (skipped >= range.bytes()) return {};
  return {element(range.data, skipped, Dtype::kU8),
          (range.bytes() - skipped) / kHugePage * kHugePage};
}

void give_back_private_pages(Buffer pages) { madvise(pages.data, pages.bytes(), MADV_DONTNEED); }

void give_back_shared_pages(Buffer pages) { madvise(pages.data, pages.bytes(), MADV_REMOVE); }

// Most systems give shared memory a huge page only on this request, and only where it has a page.
void take_shared_huge_pages(Buffer pages) {
  for (size_t offset = 0; offset < pages.bytes(); offset += kHugePage) {
    std::byte* page = element(pages.data, offset, Dtype::kU8);
    take_small_pages({page, page_bytes()});
    madvise(page, kHugePage, kCollapse);
  }
}

void take_small_pages(Buffer pages) { madvise(pages.data, pages.bytes(), kPopulateWrite); }

size_t private_resident_bytes() {
  size_t mapped = 0;
  size_t resident = 0;
  size_t shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  return (resident - shared) * page_bytes();
}

}  // namespace shardwise
