#include "memory/poison.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "support/backoff.hpp"
#include "support/config.hpp"

namespace gpusim {

void LazyPoison::zero(size_t offset, size_t size) const {
  for (const size_t end = offset + size; offset < end;) {
    const size_t part = std::min(kChunk - offset % kChunk, end - offset);
    State fresh = kFresh;
    if (part < kChunk || !state(offset / kChunk).compare_exchange_strong(fresh, kFilled)) {
      reach(offset, part);
      std::memset(data_ + offset, 0, part);
    }
    offset += part;
  }
}

void LazyPoison::fill(size_t chunk) const {
  if (State fresh = kFresh; !state(chunk).compare_exchange_strong(fresh, kFilling)) {
    // The process that is filling it may be killed before it is done.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    for (Backoff backoff; std::chrono::steady_clock::now() < patience; backoff.pace(false)) {
      if (state(chunk) == kFilled) return;
    }
  }
  std::memset(data_ + chunk * kChunk, kPoisonByte, std::min(kChunk, size_ - chunk * kChunk));
  state(chunk) = kFilled;
}

}  // namespace gpusim
