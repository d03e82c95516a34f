// Engines whose passing buffers come from the caller's allocator.
#include <list>

#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

// As a framework's: it reuses a block at once, in the order of its one stream. It overwrites each
// block when it lends it and when it gets it back, as the framework's other work would.
class CachingAllocator {
 public:
  CachingAllocator(const Rank& rank, const TestStream& stream) : rank_(rank), stream_(stream) {}
  ~CachingAllocator() { stream_.sync(); }

  // The units whose memory is lent now, and SW_NO_UNIT for each other block.
  std::vector<size_t> lent() const {
    std::vector<size_t> units;
    for (const Block& block : blocks_) {
      if (block.is_lent) units.push_back(block.unit);
    }
    std::sort(units.begin(), units.end());
    return units;
  }
  bool has_lent(const void* data, size_t unit) const {
    return std::ranges::any_of(blocks_, [&](const Block& block) {
      return block.is_lent && block.unit == unit && block.array.data() == data;
    });
  }

  // Before the model's engine is created.
  void serve(SmallModel& model) const {
    model.stream = stream_;
    model.options.stream = stream_;
    model.options.allocator = &table;
  }

  bool is_exhausted = false;
  int trims = 0;
  const sw_allocator table{
      sizeof(sw_allocator), this,
      [](void* self, size_t bytes, size_t unit, sw_stream /*stream*/, void** data) {
        return static_cast<CachingAllocator*>(self)->allocate(bytes, unit, data);
      },
      [](void* self, void* data, size_t unit, sw_stream /*stream*/) {
        static_cast<CachingAllocator*>(self)->release(data, unit);
      },
      [](void* self) { ++static_cast<CachingAllocator*>(self)->trims; }};

 private:
  struct Block {
    Array array;
    size_t unit = SW_NO_UNIT;
    bool is_lent = false;
  };

  sw_status allocate(size_t bytes, size_t unit, void** data) {
    if (is_exhausted) return SW_ERROR_MEMORY;
    auto block = std::ranges::find_if(
        blocks_, [&](const Block& each) { return !each.is_lent && each.array.size() == bytes; });
    if (block == blocks_.end()) {
      block = blocks_.insert(block, {Array(rank_.device, SW_U8, Values(bytes))});
    }
    block->unit = unit;
    block->is_lent = true;
    stream_.lag();
    overwrite(*block);
    *data = block->array.data();
    return SW_OK;
  }

  void release(void* data, size_t unit) {
    EXPECT_TRUE(has_lent(data, unit));
    for (Block& block : blocks_) {
      if (block.array.data() != data) continue;
      block.is_lent = false;
      overwrite(block);
    }
  }

  void overwrite(const Block& block) const {
    stream_.write(block.array.data(), Bytes(block.array.size(), std::byte{0xFF}));
  }

  const Rank& rank_;
  TestStream stream_;
  std::list<Block> blocks_;
};

const std::vector<SmallParam> kLayers = {
    {"a", Values(200, 1)}, {"b", Values(200, 2)}, {"c", Values(200, 3)}, {"d", Values(200, 4)}};

using Allocators = EngineTest;
RUN_ON_EACH_DEVICE(Allocators);

// The gradients come in the order that the engine least expects, so that it needs more buffers.
TEST_P(Allocators, ServeTrainingAtEveryStageAndGetEverythingBack) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    const TestStream stream(device());
    CachingAllocator allocator(rank, stream);
    {
      SmallModel model(rank, stage, kLayers);
      allocator.serve(model);
      model.create(comm);
      for (int step = 1; step <= 2; ++step) {
        model.backward(std::vector(4, Values(200, 2.0 * rank.rank)));
        model.step();
        for (const size_t param : {0, 1, 3, 2}) {
          EXPECT_TRUE(same(model.weights(param), Values(200, param + 1.0 - step)));
        }
      }
      sw::check(sw_engine_gather_begin(model, 1, 0, stream));
      EXPECT_TRUE(same(model.read(1), Values(200, 0)));
      sw::check(sw_engine_gather_end(model, stream));
    }
    EXPECT_EQ(allocator.lent().size(), 0);
  });
}

TEST_P(Allocators, LendAUnitsMemoryFromItsPrefetchToItsRelease) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(device());
    CachingAllocator allocator(rank, stream);
    SmallModel model(rank, 3, kLayers);
    allocator.serve(model);
    model.options.inference = 1;
    model.create(comm);
    const size_t at_rest = model.memory().buffers;
    for (size_t unit = 0; unit < 3; ++unit) {
      model.acquire(unit, SW_FORWARD);
      EXPECT_EQ(allocator.lent(), (std::vector{unit, unit + 1}));
      EXPECT_TRUE(allocator.has_lent(model.address(unit), unit));
      EXPECT_EQ(model.memory().buffers - at_rest, 2 * 256 * sizeof(float));
      model.release(unit, SW_FORWARD);
      EXPECT_EQ(allocator.lent(), std::vector{unit + 1});
    }
  });
}

// Either way the allocator's cache cannot starve the engine.
TEST_P(Allocators, LendGradientBuffersOrAreTrimmedBeforeTheEngineAllocatesThem) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(device());
    CachingAllocator allocator(rank, stream);
    SmallModel model(rank, 3, kLayers);
    allocator.serve(model);
    model.create(comm);
    const auto lent = [&] { return std::ranges::count(allocator.lent(), SW_NO_UNIT); };
    const int trims = allocator.trims;
    // With all four units open at once, two buffers are too few. Those that the peers address are
    // trimmed for when they are added, and any others are lent for the step.
    model.backward(std::vector<Values>(4, Values(256, 1)));
    EXPECT_EQ(trims > 0 ? lent() + allocator.trims - trims : lent() - 2, 2);
  });
}

TEST_P(Allocators, HaveTheGradientBuffersBetweenTheStepsOfStage3) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(device());
    CachingAllocator allocator(rank, stream);
    SmallModel model(rank, 3, kLayers);
    allocator.serve(model);
    model.create(comm);
    for (int step = 1; step <= 3; ++step) {
      EXPECT_EQ(std::ranges::count(allocator.lent(), SW_NO_UNIT), 0);
      model.backward({Values(200, 1)});
      EXPECT_GT(std::ranges::count(allocator.lent(), SW_NO_UNIT), 0);
      model.step();
      EXPECT_TRUE(same(model.weights(0), Values(200, 1 - step)));
      EXPECT_TRUE(same(model.weights(1), Values(200, 2)));
    }
  });
}

TEST_P(Allocators, ThatAreExhaustedOrIncompleteGiveAnError) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    CachingAllocator allocator(rank, TestStream(device(), false));
    SmallModel model(rank, 3, kLayers);
    sw_allocator incomplete = SW_ALLOCATOR_INIT;
    model.options.allocator = &incomplete;
    EXPECT_TRUE(fails(model.try_create(comm), SW_ERROR_ARGUMENT, {"allocate or release is NULL"}));
    model.options.allocator = &allocator.table;
    allocator.is_exhausted = true;
    EXPECT_TRUE(fails(model.try_create(comm), SW_ERROR_MEMORY, {"allocator could not give"}));
  });
}

}  // namespace
}  // namespace shardwise::test
