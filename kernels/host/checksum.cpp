// The host's vector loop for checksums. kernels/checksum.hpp explains them.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/checksum.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardwise::host::HWY_NAMESPACE {

uint64_t checksum_range(const Checksum& c, size_t first, size_t count) {
  const size_t end = first + count;
  uint64_t total = 0;
#if HWY_TARGET != HWY_SCALAR
  // A word is two lanes: its low half and its high half.
  constexpr size_t kWords = kLanes / 2;
  const hn::Repartition<uint64_t, BitsTag> word_tag;
  const Bits multipliers = hn::OddEven(bits(Checksum::kHighKey), bits(Checksum::kLowKey));
  const Bits word_of_lane = hn::ShiftRight<1>(hn::Iota(BitsTag(), 0));
  Bits keys = (word_of_lane + bits(static_cast<uint32_t>(c.position + first))) * multipliers;
  const Bits key_step = bits(kWords) * multipliers;
  auto sums = hn::Zero(word_tag);
  for (; first + kWords <= end; first += kWords) {
    prefetch(c.words + first, Full());
    const Bits halves = hn::BitCast(BitsTag(), hn::LoadU(word_tag, c.words + first)) + keys;
    const Bits high = hn::BitCast(BitsTag(), hn::ShiftRight<32>(hn::BitCast(word_tag, halves)));
    sums += hn::MulEven(halves, high);
    keys += key_step;
  }
  total = hn::GetLane(hn::SumOfLanes(word_tag, sums));
#endif
  for (; first < end; ++first) {
    uint64_t word = 0;
    std::memcpy(&word, c.words + first, sizeof word);
    total += c.term(word, first);
  }
  return total;
}

}  // namespace shardwise::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::host {

HWY_EXPORT(checksum_range);

uint64_t checksum(const Checksum& checksum, size_t first, size_t count) {
  return HWY_DYNAMIC_DISPATCH(checksum_range)(checksum, first, count);
}

}  // namespace shardwise::host
#endif
