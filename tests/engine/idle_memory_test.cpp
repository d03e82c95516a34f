// The gradients' memory, which stage 3 lends to the activations between the steps.
#include <sys/mman.h>

#include "tests/engine/layers.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

// Memory of the program's that goes straight back to the system, as a large tensor's does.
std::shared_ptr<void> activations(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  return {data, [bytes](void* old) { munmap(old, bytes); }};
}

// A rank's share of shared pages moves with what the others have mapped, but the mean does not.
double mean_bytes_in_use(sw_comm* comm) {
  sw::check(sw_barrier(comm, nullptr));
  auto bytes = static_cast<double>(bytes_in_use(SW_DEVICE_HOST));
  sw::check(sw_all_reduce(&bytes, &bytes, 1, SW_F64, SW_OP_AVG, comm, nullptr));
  return bytes;
}

struct IdleCase {
  const char* preset;
  // The first of the four steps whose backward pass frees the program's memory.
  int frees_from;
  bool lends;
};

// A single late free, as when malloc trims its heap, does not move the peak.
TEST(IdleMemory, IsGivenBackAsPlannedIfTheBackwardPassesFreeActivations) {
  for (const IdleCase each : {IdleCase{"zero3", 0, true}, IdleCase{"zero3", 3, false},
                              IdleCase{"zero3_speed", 0, false}}) {
    run_connected({SW_DEVICE_HOST}, [&](const Rank& rank, sw_comm* comm) {
      constexpr size_t kLayers = 4;
      constexpr size_t kEach = 4 << 20;
      Layers layers(rank, each.preset, kLayers, kEach);
      const sw_memory_report plan = layers.plan().memory;
      const auto peak =
          static_cast<double>(plan.weights + plan.gradients + plan.optimizer + plan.buffers);
      // Half of the fp32 sums, and two layers of bf16 gradients.
      const size_t idle = kLayers * kEach * 4 / 2 + 2 * kEach * 2;
      EXPECT_EQ(plan.idle, std::string(each.preset) == "zero3" ? idle : 0);
      const double before = mean_bytes_in_use(comm);
      layers.create(comm);
      std::shared_ptr<void> saved;
      for (int step = 0; step < 4; ++step) {
        if (!saved) saved = activations(idle);
        layers.step([&](size_t unit, sw_pass pass) {
          if (pass == SW_BACKWARD && unit == 0 && step >= each.frees_from) saved = nullptr;
        });
        sw::check(sw_engine_free_grads(layers, layers.stream));
        sw::check(sw_engine_wait(layers, nullptr));
      }
      EXPECT_NEAR(mean_bytes_in_use(comm) - before, peak - (each.lends ? idle : 0), peak / 20)
          << each.preset << " " << each.frees_from;
      sw::check(sw_barrier(comm, nullptr));
    });
  }
}

Values sum_of(const SmallModel& model, size_t count) {
  Bytes values(count * sizeof(float));
  sw::check(sw_engine_read(model, 0, "grad/sum", values.data(), values.size(), model.stream));
  return decode(SW_F32, values);
}

// Asking for the shard seals the sums, and giving back their pages must not count as a write.
TEST(IdleMemory, KeepsTheSumsUntilTheLastRankIsDoneWithThem) {
  run_connected({SW_DEVICE_HOST}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kMany = 2 << 20;
    SmallModel model(rank, 3, {{"a", Values(kMany, 0)}});
    model.create(comm);
    sw_shard shard = SW_SHARD_INIT;
    sw::check(sw_engine_shard(model, 0, "grad/sum", &shard));
    for (int step = 0; step < 4; ++step) {
      std::shared_ptr<void> saved = activations(64 << 20);
      model.add(0, Values(kMany, 1 + 2 * rank.rank));
      saved = nullptr;
      sw::check(model.try_end());
      model.step();
      const bool is_first = rank.rank == step % 2;
      if (is_first) sw::check(sw_engine_free_grads(model, model.stream));
      sw::check(sw_engine_wait(model, nullptr));
      sw::check(sw_barrier(comm, nullptr));
      if (is_first) continue;
      EXPECT_TRUE(same(sum_of(model, kMany), Values(kMany, 4)));
      // In one step it never says that it is done.
      if (step != 1) sw::check(sw_engine_free_grads(model, model.stream));
    }
    EXPECT_TRUE(same(model.tensor(0, "master"), Values(kMany, -8)));
  });
}

using FreedSums = EngineTest;
RUN_ON_EACH_DEVICE(FreedSums);

TEST_P(FreedSums, CannotBeReadOrEditedButAStepThatHasBegunKeepsItsOwn) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"a", Values(100, 0)}});
    model.create(comm);
    for (int step = 1; step <= 2; ++step) {
      model.backward({Values(100, 1)});
      sw::check(sw_engine_free_grads(model, model.stream));
      EXPECT_TRUE(same(sum_of(model, 100), Values(100, 2)));
      model.step();
      sw::check(sw_engine_free_grads(model, model.stream));
      std::array<float, 100> values{};
      EXPECT_TRUE(
          fails(sw_engine_read(model, 0, "grad/sum", values.data(), sizeof values, model.stream),
                SW_ERROR_ORDER, {"sw_engine_free_grads"}));
      EXPECT_TRUE(fails(sw_engine_edit_grads(model, nullptr, model.stream), SW_ERROR_ORDER,
                        {"sw_engine_free_grads"}));
      EXPECT_TRUE(same(model.tensor(0, "master"), Values(100, -step)));
    }
  });
}

}  // namespace
}  // namespace shardwise::test
