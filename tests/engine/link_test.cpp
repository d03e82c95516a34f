// Under tests/on-machines 4: the plan's bytes between machines, against the kernel's counters.
#include <fstream>

#include "tests/engine/layers.hpp"

namespace shardwise::test {
namespace {

// What this machine has sent, with all headers.
double sent_on_link() {
  std::ifstream table("/proc/thread-self/net/dev");
  std::string word;
  while (table >> word && word != "eth0:") {
  }
  std::array<double, 9> columns{};
  for (double& column : columns) table >> column;
  return columns.back();
}

void expect_planned_bytes(const Rank& rank, sw_comm* comm, const char* preset, int shard_ranks,
                          sw_codec compress = SW_CODEC_NONE) {
  Layers layers(rank, preset, 3, 1 << 19);
  layers.options.shard_ranks = shard_ranks;
  layers.options.compress = compress;
  layers.create(comm);
  layers.step();
  sw::check(sw_barrier(comm, nullptr));
  const double before = sent_on_link();
  sw::check(sw_barrier(comm, nullptr));
  layers.step();
  sw::check(sw_barrier(comm, nullptr));
  const double sent = sent_on_link() - before;
  sw::check(sw_barrier(comm, nullptr));
  const Layers::Plan plan = layers.plan_between_machines(rank.size / 4);
  EXPECT_EQ(layers.memory().idle, plan.memory.idle) << preset << " in groups of " << shard_ranks;
  const auto planned = static_cast<double>(plan.sent);
  EXPECT_NEAR(sent, planned, 0.05 * planned) << preset << " in groups of " << shard_ranks;
}

TEST(Link, CarriesWhatThePlanSays) {
  ASSERT_EQ(test_machines(), 4);
  for (const int size : {4, 8}) {
    run_connected({.size = size}, [](const Rank& rank, sw_comm* whole) {
      // The ranks take turns at the machines, and a plan has each machine's side by side.
      sw_comm* split = nullptr;
      sw::check(sw_comm_split(whole, 0, rank.rank % 4, &split));
      const sw::Comm comm(split);
      expect_planned_bytes(rank, split, "ddp", 0);
      expect_planned_bytes(rank, split, "zero2", 0);
      for (const int shard_ranks : {0, 2, 4})
        expect_planned_bytes(rank, split, "zero3", shard_ranks);
      expect_planned_bytes(rank, split, "ddp", 0, SW_CODEC_INT4);
      expect_planned_bytes(rank, split, "zero2", 0, SW_CODEC_INT8);
      expect_planned_bytes(rank, split, "zero3", 4, SW_CODEC_INT4);
    });
  }
}

}  // namespace
}  // namespace shardwise::test
