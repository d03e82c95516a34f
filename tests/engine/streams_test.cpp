// Callers whose streams are behind, or who use several.
#include <future>

#include "core/host/host_device.hpp"
#include "core/host/host_stream.hpp"
#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Streams = EngineTest;
RUN_ON_EACH_DEVICE(Streams);

// An engine that has failed is freed once its own stream is done, which follows the caller's.
TEST(HostStreams, ThatHaveFailedStillFollowTheOthers) {
  HostDevice device(1);
  HostStream failed;
  HostStream other;
  std::promise<void> may_end;
  failed.push([] { fail(Status::kPeer, "a rank has died"); });
  other.push([ended = may_end.get_future().share()] { ended.wait(); });
  device.make_event(EventKind::kPlain)->relay({&other}, {&failed});
  EXPECT_NO_THROW(EXPECT_FALSE(failed.wait(0.05)));
  may_end.set_value();
  EXPECT_THROW(failed.wait(HUGE_VAL), Error);
}

TEST_P(Streams, ANestedAcquireWaitsForTheWeightsToo) {
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    for (const bool names_memory : {false, true}) {
      SmallModel model(rank, 3, {{"w", Values(200, 3)}});
      model.create(comm);
      const Array own(device(), SW_F32, Values(256));
      const TestStream other(device());
      model.stream.lag();
      rank.pause();
      sw::check(sw_engine_acquire(model, 0, SW_FORWARD, names_memory ? own.data() : nullptr,
                                  nullptr, model.stream));
      sw::check(sw_engine_acquire(model, 0, SW_FORWARD, nullptr, nullptr, other));
      EXPECT_TRUE(same(decode(SW_F32, other.read(model.address(0), 800)), Values(200, 3)));
      model.stream.sync();
    }
  });
}

TEST_P(Streams, AGatherWaitsForEarlierWorkOnTheCallersMemory) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"w", Values(200, 3)}});
    model.options.prefetch = 0;
    model.create(comm);
    const Array own(device(), SW_F32, Values(256));
    model.stream.lag();
    model.stream.write(own.data(), Bytes(own.size()));
    sw::check(sw_engine_acquire(model, 0, SW_FORWARD, own.data(), nullptr, model.stream));
    EXPECT_TRUE(same(model.read(0), Values(200, 3)));
  });
}

TEST_P(Streams, AnAcquireFollowsAStepOnAnotherStream) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(200)}});
    model.create(comm);
    const TestStream other(device());
    model.backward({Values(200, 1)});
    other.lag();
    sw::check(sw_engine_step(model, nullptr, other));
    EXPECT_TRUE(same(model.weights(0), Values(200, -1)));
  });
}

TEST_P(Streams, WaitingCoversWhatTheEngineHasQueuedOnTheCallers) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 3, {{"given", Values(64, 3)}, {"zeroed", Values(64)}});
    model.params[1].unit = 0;
    model.options.reshard_after_forward = 0;
    model.options.poison = 1;
    model.create(comm);
    model.backward({});
    model.step();
    const auto after_waiting = [&](const void* data) {
      sw::check(sw_engine_wait(model, nullptr));
      return decode(SW_F32, TestStream(device()).read(data, 4))[0];
    };
    const Array own(device(), SW_F32, Values(128));
    model.stream.lag();
    sw::check(sw_engine_acquire(model, 0, SW_BACKWARD, own.data(), nullptr, model.stream));
    EXPECT_EQ(after_waiting(own.data()), 3);

    void* buffer = nullptr;
    model.stream.lag();
    sw::check(sw_engine_grad_buffer(model, 1, &buffer, nullptr, model.stream));
    EXPECT_EQ(after_waiting(buffer), 0);
    model.stream.lag();
    sw::check(sw_engine_add_grad(model, 1, own.data(), SW_F32, model.stream));
    EXPECT_EQ(after_waiting(buffer), 3);
  });
}

TEST_P(Streams, WhatTheCallerHasQueuedIsReadOnlyOnceItIsDone) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    void* buffer = nullptr;
    int add = 0;
    sw::check(sw_engine_grad_buffer(model, 0, &buffer, &add, model.stream));
    model.stream.lag();
    model.stream.write(buffer, encode(SW_F32, {3}));
    sw::check(sw_engine_backward_end(model, model.stream));
    EXPECT_EQ(model.step().norm, 3);

    const Array count(device(), SW_I64, {-1});
    model.stream.lag();
    model.stream.write(count.data(), encode(SW_I64, {7}));
    sw::check(sw_engine_set_tensor(model, 0, "step", count.data(), 8, 0, model.stream));
    EXPECT_TRUE(same(model.tensor(0, "step"), {7}));
  });
}

TEST_P(Streams, StateIsReadAndReplacedAfterTheStepsBeforeIt) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(200)}});
    model.create(comm);
    size_t bytes = 0;
    sw::check(sw_engine_local_bytes(model, &bytes));
    Bytes state(bytes);
    const auto queue_step = [&] {
      model.backward({Values(200, 1)});
      model.stream.lag();
      sw::check(sw_engine_step(model, nullptr, model.stream));
      model.stream.lag();
    };
    queue_step();
    sw::check(sw_engine_export(model, state.data(), bytes, model.stream));

    queue_step();
    Bytes master(800);
    sw::check(sw_engine_get_tensor(model, 0, "master", master.data(), 800, 0, model.stream));
    if (rank.rank == 0) {
      EXPECT_TRUE(same(decode(SW_F32, master), Values(200, -2)));
    }

    // This read is still queued when this rank, or a peer that is ahead, replaces the weights.
    const Array before(device(), SW_F32, Values(200));
    model.acquire(0, SW_FORWARD);
    for (int i = 0; i < (rank.is_held_back ? 20 : 1); ++i) model.stream.lag();
    model.stream.copy(before.data(), model.address(0), before.size());
    model.release(0, SW_FORWARD);
    sw::check(sw_engine_import(model, state.data(), bytes, model.stream));
    EXPECT_TRUE(same(before.read(model.stream), Values(200, -2)));
    EXPECT_TRUE(same(model.weights(0), Values(200, -1)));
  });
}

}  // namespace
}  // namespace shardwise::test
