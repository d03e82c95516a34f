#include "sharding/grads/idle_pages.hpp"

#include <ctime>

#include "core/host/host_stream.hpp"
#include "core/host/pages.hpp"

namespace shardwise {
namespace {

// A pass must free at least this fraction of the idle bytes. The passes' own peak lies before their
// first call, and is several times what can be seen then.
constexpr size_t kLeastShrinkDivisor = 4;

// A huge page usually comes in 0.1 ms, and as many small ones in 1.5. But it takes longer than they
// do if the system must compact its memory first, or if a hypervisor has taken it while it was
// free.
constexpr double kSlowHugePageSeconds = 2e-3;
constexpr int kSmallAfterSlow = 32;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

// The first pass says little, since malloc is still finding out which sizes to keep.
void IdlePages::note_pass() {
  if (at_start_ || passes_ == 0 || !is_on()) return;
  at_start_ = private_resident_bytes();
}

void IdlePages::end_pass(size_t idle_bytes) {
  ++passes_;
  if (const std::optional<size_t> at_start = std::exchange(at_start_, std::nullopt)) {
    most_at_start_ = std::max(most_at_start_, *at_start);
    most_at_end_ = std::max(most_at_end_, private_resident_bytes());
    peaks_at_start_ = most_at_start_ > most_at_end_ + idle_bytes / kLeastShrinkDivisor;
  }
}

void IdlePages::give_back(Buffer range, bool is_shared) {
  const Buffer pages = huge_pages_in(range);
  if (pages.count == 0) return;
  if (is_shared) note_given_back(pages);
  submit(ctx_.mesh.stream(), [pages, is_shared] {
    is_shared ? give_back_shared_pages(pages) : give_back_private_pages(pages);
  });
}

void IdlePages::note_given_back(Buffer range) {
  const Buffer pages = huge_pages_in(range);
  for (size_t offset = 0; offset < pages.count; offset += kHugePage) {
    absent_.insert(element(pages.data, offset, Dtype::kU8));
  }
}

void IdlePages::take(ConstBuffer range, Stream stream) {
  const auto* begin = static_cast<const std::byte*>(range.data);
  auto page = absent_.lower_bound(begin - reinterpret_cast<uintptr_t>(begin) % kHugePage);
  while (page != absent_.end() && *page < begin + range.bytes()) {
    submit(stream, [this, data = *page] { take_now(data); });
    page = absent_.erase(page);
  }
}

void IdlePages::take_now(std::byte* page) {
  if (small_to_come_ > 0) {
    --small_to_come_;
    return take_small_pages({page, kHugePage});
  }
  const double start = thread_seconds();
  take_shared_huge_pages({page, kHugePage});
  if (thread_seconds() - start > kSlowHugePageSeconds) small_to_come_ = kSmallAfterSlow;
}

}  // namespace shardwise
