// Plans, against the ZeRO formula, the engine's own report and the memory that a rank really has.
#include "tests/engine/layers.hpp"

namespace shardwise::test {
namespace {

using Memory = OnEachDevice;
RUN_ON_EACH_DEVICE(Memory);

using Kinds = std::array<size_t, 5>;

Kinds kinds(const sw_memory_report& m) {
  return {m.weights, m.gradients, m.optimizer, m.buffers, m.offloaded};
}

size_t on_device(const sw_memory_report& m) {
  return m.weights + m.gradients + m.optimizer + m.buffers;
}

std::vector<const char*> presets() {
  std::vector<const char*> names;
  while (const char* name = sw_preset_name(names.size())) names.push_back(name);
  return names;
}

TEST(Presets, CanBeListedAndAnUnknownOneIsRefused) {
  std::string names;
  for (const char* name : presets()) names += std::string(name) + " ";
  EXPECT_EQ(names, "ddp zero1 zero2 zero3 zero3_speed zero3_min_memory ");
  EXPECT_STRNE(sw_preset_description(5), sw_preset_description(4));
  EXPECT_EQ(sw_preset_description(6), nullptr);
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  EXPECT_TRUE(
      fails(sw_preset_apply("zero4", &options), SW_ERROR_ARGUMENT, {"zero4", "zero3_speed"}));
}

TEST(Plan, IsTheZeroFormulaPlusUnitsInFlight) {
  constexpr size_t kRanks = 64;
  constexpr size_t kLayer = size_t{1} << 26;
  constexpr size_t kAll = 20 * kLayer;
  constexpr size_t kShard = kAll / kRanks;
  // The buffers of a GPU: units of weights and gradients; 16 channels of NCCL's ring, tree and
  // NVLS; staging; a widened chunk of a layer, and a slice of its sums; and 1 MiB for transfers.
  constexpr size_t kNccl = ((16 * (12 + 12 + 16) + 16 + 128) << 20) + 4 * kLayer / kRanks;
  const auto buffers = [](size_t units) { return units * 2 * kLayer + kNccl + (1 << 20); };
  const std::vector<Kinds> expected = {
      {2 * kAll, (2 + 4) * kAll, 12 * kAll, buffers(0), 0},
      {2 * kAll, 2 * kAll + 4 * kShard, 12 * kShard, buffers(0), 0},
      {2 * kAll, 4 * kShard, 12 * kShard, buffers(2), 0},
      {2 * kShard, 4 * kShard, 12 * kShard, buffers(2 + 2), 0},
      {2 * kShard, 4 * kShard, 12 * kShard, buffers(2 + 20), 0},
      {2 * kShard, 0, 0, buffers(2 + 1) + 4 * kLayer / kRanks, 18 * kShard}};
  // A plan needs no GPU, and neither does a stream of the host.
  Rank rank{0, kRanks, SW_DEVICE_HOST, false, {}};
  for (size_t i = 0; i < expected.size(); ++i) {
    rank.device = SW_DEVICE_HOST;
    const Layers layers(rank, presets()[i], 20, kLayer);
    rank.device = SW_DEVICE_CUDA;
    EXPECT_EQ(kinds(layers.plan().memory), expected[i]) << presets()[i];
  }
}

TEST(Plan, HasGatherBuffersOnTheHostOnlyIfAShardGroupSpansMachines) {
  const Rank rank{0, 8, SW_DEVICE_HOST, false, {}};
  Layers layers(rank, "zero3", 4, 1 << 20);
  const size_t on_one = layers.plan().memory.buffers;
  EXPECT_EQ(layers.plan_between_machines(4).memory.buffers, on_one + 2 * (2 << 20));
  layers.options.shard_ranks = 4;
  EXPECT_EQ(layers.plan_between_machines(4).memory.buffers, layers.plan().memory.buffers);
}

TEST_P(Memory, AndTrafficAreReportedAsPlanned) {
  run_connected({device(), 4}, [](const Rank& rank, sw_comm* comm) {
    for (const char* preset : presets()) {
      for (const bool is_plain : {true, false}) {
        SCOPED_TRACE(preset);
        Layers layers(rank, preset, 4, 1000);
        if (!is_plain && layers.options.stage > 0) layers.options.shard_ranks = 2;
        if (!is_plain) layers.options.wire_dtype = SW_F32;
        layers.create(comm);
        layers.step();
        EXPECT_EQ(kinds(layers.memory()), kinds(layers.plan().memory));
        EXPECT_EQ(layers.memory().idle, layers.plan().memory.idle);
        EXPECT_EQ(layers.phase(SW_PHASE_GATHER).bytes + layers.phase(SW_PHASE_REDUCE).bytes +
                      layers.phase(SW_PHASE_UPDATE).bytes,
                  layers.plan().sent);
      }
    }
  });
}

TEST_P(Memory, OfAUnitThatEnclosesTheOthersIsPlanned) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    Layers layers(rank, "zero3", 5, 1000);
    const std::array<int32_t, 5> reshards = {0, 1, 1, 1, 1};
    layers.options.reshard_units = reshards.data();
    layers.create(comm);
    layers.step();
    EXPECT_EQ(kinds(layers.memory()), kinds(layers.plan().memory));
  });
}

TEST_P(Memory, ThatAWrongGuessOfTheOrderTookIsGivenBack) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    Layers layers(rank, "zero2", 6, 1000);
    const std::array<size_t, 6> forwards = {0, 1, 2, 3, 4, 5};
    layers.options.grad_order = forwards.data();
    layers.create(comm);
    const size_t planned = layers.plan().memory.buffers;
    for (const bool is_first : {true, false}) {
      size_t peak = 0;
      layers.step([&](size_t, sw_pass) { peak = std::max(peak, layers.memory().buffers); });
      EXPECT_EQ(peak > planned, is_first);
      EXPECT_EQ(layers.memory().buffers, planned);
    }
  });
}

// It is sampled while each unit is acquired, and after the step. The first step lends what is idle.
TEST_P(Memory, MeasuredFromOutsideIsWithinATenthOfThePlan) {
  for (const char* preset : presets()) {
    run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
      // On the host it must dwarf the threads and heap, and on the simulator it must be quick.
      Layers layers(rank, preset, 8, on_host() ? 2 << 20 : 1 << 19);
      const size_t before = bytes_in_use(device());
      layers.create(comm);
      layers.step();
      size_t peak = 0;
      const auto sample = [&](auto...) { peak = std::max(peak, bytes_in_use(device())); };
      if (on_host()) layers.step(sample);
      sample();
      // Had a peer gone, its share of the pages would be ours.
      sw::check(sw_barrier(comm, nullptr));
      const auto planned = static_cast<double>(on_device(layers.plan().memory));
      const double of_nccl = on_host() ? 0 : 16 * 12 << 20;  // It would dwarf any other error.
      EXPECT_NEAR(static_cast<double>(peak - before), planned, (planned - of_nccl) / 10) << preset;
    });
  }
}

TEST_P(Memory, DoesNotGrowOverAThousandSteps) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    Layers layers(rank, "zero3", 3, 100);
    layers.create(comm);
    for (int step = 0; step < 20; ++step) layers.step();
    const size_t before = bytes_in_use(device());
    for (int step = 0; step < 1000; ++step) layers.step();
    EXPECT_LE(bytes_in_use(device()), before + (on_host() ? 128 << 10 : 0));
    sw::check(sw_barrier(comm, nullptr));
  });
}

}  // namespace
}  // namespace shardwise::test
