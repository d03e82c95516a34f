// Stage 3 on one host, where the ranks read one copy of the weights in place.
#include <sys/mman.h>
#include <sys/resource.h>

#include <cstring>
#include <span>

#include "tests/engine/layers.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

// Many pages, and shards that begin in the middle of one.
constexpr size_t kValues = 5000;
const std::vector<SmallParam> kTwo = {{"a", Values(kValues, 1)}, {"b", Values(kValues, 2)}};

TEST(CommonWeights, TakeNoMemoryWhenTheyAreAcquiredAndRead) {
  run_connected({SW_DEVICE_HOST}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kMany = 4 << 20;
    SmallModel model(rank, 3, {{"a", Values(kMany, 1)}});
    model.create(comm);
    sw::check(sw_barrier(comm, nullptr));
    const size_t before = bytes_in_use(SW_DEVICE_HOST);
    sw::check(sw_barrier(comm, nullptr));
    model.acquire(0, SW_FORWARD);
    model.stream.sync();
    const std::span weights(static_cast<const float*>(model.address(0)), kMany);
    EXPECT_EQ(std::ranges::count(weights, 1.0F), kMany);
    sw::check(sw_barrier(comm, nullptr));
    EXPECT_LT(bytes_in_use(SW_DEVICE_HOST), before + kMany * sizeof(float) / 4);
    sw::check(sw_barrier(comm, nullptr));
    model.release(0, SW_FORWARD);
  });
}

TEST(CommonWeights, KeepAStrayWriteFromTheShardsAndFromOtherRanks) {
  run_connected({SW_DEVICE_HOST, 3}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, kTwo);
    model.create(comm);
    model.acquire(0, SW_FORWARD);
    if (rank.rank == 1) model.write(0, Values(kValues, 7));
    model.stream.sync();
    sw::check(sw_barrier(comm, nullptr));
    EXPECT_TRUE(same(model.read(0), Values(kValues, rank.rank == 1 ? 7 : 1)));
    model.release(0, SW_FORWARD);
    EXPECT_TRUE(same(model.weights(1), Values(kValues, 2)));
    EXPECT_TRUE(same(model.weights(0), Values(kValues, 1)));
    sw::check(sw_engine_gather_begin(model, 1, 0, model.stream));
    EXPECT_TRUE(
        fails(sw_engine_gather_end(model, model.stream), SW_ERROR_ORDER, {"\"a\"", "lost"}));
  });
}

// Both leave private copies of pages that have the right values, but would not follow an update.
TEST(CommonWeights, FollowTheUpdateAfterAWriteThatWasUndoneAndWhenLocked) {
  run_connected({SW_DEVICE_HOST}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, kTwo);
    model.options.reshard_after_forward = 0;
    model.create(comm);
    for (int step = 0; step < 3; ++step) {
      model.open();
      model.write(0, Values(kValues, 7));
      model.write(0, Values(kValues, 1 - step));
      model.stream.sync();
      ASSERT_EQ(mlock(model.address(1), kValues * sizeof(float)), 0);
      model.backward({Values(kValues, 1), Values(kValues, 1)});
      model.step();
      EXPECT_TRUE(same(model.weights(0), Values(kValues, -step)));
      EXPECT_TRUE(same(model.weights(1), Values(kValues, 1 - step)));
    }
  });
}

// Unit 0 is held across the clip, and unit 1 is only kept, since it is not resharded.
TEST(CommonWeights, ThatAreGatheredStayAsTheyAreWhileTheCallersStepTheirShards) {
  run_connected({SW_DEVICE_HOST}, [](const Rank& rank, sw_comm* comm) {
    sw_optimizer external = SW_SGD_INIT;
    external.algorithm = SW_EXTERNAL;
    SmallModel model(rank, 3, kTwo, {external});
    const std::array<int32_t, 2> reshards = {1, 0};
    model.options.reshard_units = reshards.data();
    model.create(comm);
    model.backward({Values(kValues, 1), Values(kValues, 1)});
    model.acquire(0, SW_FORWARD);
    sw::check(sw_engine_norm(model, nullptr, model.stream));
    sw::check(sw_engine_clip(model, nullptr, model.stream));
    for (const size_t param : {0, 1}) {
      sw_shard master = SW_SHARD_INIT;
      sw::check(sw_engine_shard(model, param, "master", &master));
      model.stream.write(master.data, encode(SW_F32, Values(master.count, 5)));
    }
    model.stream.sync();
    sw::check(sw_barrier(comm, nullptr));
    EXPECT_TRUE(same(model.read(0), Values(kValues, 1)));
    EXPECT_TRUE(same(model.weights(1), Values(kValues, 2)));
    model.release(0, SW_FORWARD);
    sw::check(sw_engine_update(model, nullptr, model.stream));
    for (const size_t param : {0, 1}) EXPECT_TRUE(same(model.weights(param), Values(kValues, 5)));
  });
}

TEST(CommonWeights, AreGatheredByARankWhoseLimitWouldCountAView) {
  run_connected({SW_DEVICE_HOST}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kLayerBytes = 64 << 10;
    Layers layers(rank, "zero3", 8, kLayerBytes / 2);
    layers.options.inference = 1;
    const rlimit limit{rlim_t{1} << 60, RLIM_INFINITY};
    ASSERT_TRUE(rank.rank == 0 || setrlimit(RLIMIT_DATA, &limit) == 0);
    layers.create(comm);
    EXPECT_EQ(layers.memory().buffers - layers.plan().memory.buffers,
              rank.rank * (2 * kLayerBytes));

    const Bytes values = encode(SW_BF16, Values(kLayerBytes / 2, 3));
    sw::check(sw_engine_set_tensor(layers, 5, "weights", values.data(), values.size(), 0, nullptr));
    void* weights = nullptr;
    sw::check(sw_engine_acquire(layers, 5, SW_FORWARD, nullptr, &weights, nullptr));
    EXPECT_EQ(std::memcmp(weights, values.data(), values.size()), 0);
    sw::check(sw_engine_release(layers, 5, SW_FORWARD, nullptr));
  });
}

}  // namespace
}  // namespace shardwise::test
