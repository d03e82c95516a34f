// Ranks on different processors compare checksums, so each must give the sum as it is defined.
#include <random>

#include "kernels/kernels.hpp"
#include "tests/kernels/fixture.hpp"

namespace shardwise::test {
namespace {

using Checksums = KernelTest;
RUN_ON_EACH_DEVICE(Checksums);

TEST_P(Checksums, OfPartsAddUpToThatOfTheWhole) {
  const std::shared_ptr<Kernels> kernels =
      open_kernels({.kind = on_host() ? DeviceKind::kHost : DeviceKind::kCuda});
  constexpr uint64_t kFactor = 0xFEDCBA9876543211;
  for (const size_t count : kRaggedCounts) {
    std::mt19937_64 random(count);
    std::vector<uint64_t> words(count);
    uint64_t expected = 0;
    for (uint64_t i = 0; i < count; ++i) {
      words[i] = random();
      expected += ((words[i] + (i + 1) * 0x9E3779B1) % (1ULL << 32)) *
                  (((words[i] >> 32) + (i + 1) * 0x85EBCA77) % (1ULL << 32));
    }
    const Memory memory = kernels->device().allocate_copy(words);
    const Memory total = kernels->device().allocate(sizeof expected);
    const auto add = [&](size_t first, size_t end) {
      kernels->checksum({memory.data<uint64_t>() + first, end - first, 1 + first, kFactor,
                         total.data<uint64_t>()},
                        {});
    };
    add(count / 3, count);
    add(0, count / 3);
    uint64_t actual = 0;
    TestStream(device(), false).sync();
    kernels->device().copy_now(&actual, total.data(), sizeof actual);
    EXPECT_EQ(actual, expected * kFactor) << count << " words";
  }
}

}  // namespace
}  // namespace shardwise::test
