// Steps and collectives that are captured in a CUDA graph.
#include <atomic>
#include <csignal>
#include <thread>

#include "tests/engine/small_model.hpp"
#include "tests/gpu/support.hpp"

namespace shardwise::test {
namespace {

using Graphs = OnEachDevice;
RUN_ON_GPUS(Graphs);

class Graph {
 public:
  Graph(const TestStream& stream, const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    ok(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal));
    work();
    ok(cudaStreamEndCapture(native(stream), &graph));
    ok(cudaGraphInstantiate(&executable_, graph, 0));
    ok(cudaGraphDestroy(graph));
  }
  Graph(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(executable_); }

  void launch(const TestStream& stream) const { ok(cudaGraphLaunch(executable_, native(stream))); }

 private:
  cudaGraphExec_t executable_ = nullptr;
};

constexpr size_t kElements = 300;

// The gradient of each weight w is w + 2 * rank, and one that is stale shows.
struct Decay : SmallModel {
  Decay(const Rank& rank, int stage)
      : SmallModel(rank, stage,
                   {{"a", Values(kElements, 63)},
                    {"b", Values(kElements, 63)},
                    {"c", Values(kElements, 63)}}),
        pull(rank.device, SW_F32, Values(kElements, 2 * rank.rank)) {
    options.poison = 1;
  }

  void queue_step(size_t used = 3) const {
    for (size_t unit = 0; unit < 3; ++unit) {
      acquire(unit, SW_FORWARD);
      release(unit, SW_FORWARD);
    }
    for (size_t unit = used; unit-- > 0;) {
      acquire(unit, SW_BACKWARD);
      sw::check(sw_engine_add_grad(*this, unit, address(unit), SW_F32, stream));
      sw::check(sw_engine_add_grad(*this, unit, pull.data(), SW_F32, stream));
      sw::check(sw_engine_grad_ready(*this, unit, stream));
      release(unit, SW_BACKWARD);
    }
    sw::check(sw_engine_backward_end(*this, stream));
    sw::check(sw_engine_step(*this, nullptr, stream));
  }
  void set_lr(double lr) const {
    const sw_optimizer optimizer = sgd(lr);
    sw::check(sw_engine_set_optimizer(*this, 0, &optimizer));
  }

  Array pull;
};

TEST_P(Graphs, FindWritesThatDifferAmongTheRanksInAnyReplay) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    Decay model(rank, 2);
    model.create(comm);
    model.queue_step();
    const Graph graph(model.stream, [&] { model.queue_step(); });
    graph.launch(model.stream);
    sw::check(sw_engine_wait(model, nullptr));
    model.write(1, Values(kElements, rank.rank));
    graph.launch(model.stream);
    graph.launch(model.stream);
    EXPECT_TRUE(fails(sw_engine_wait(model, nullptr), SW_ERROR_ORDER, {"different values"}));
  });
}

// Between steps stage 3 returns its gradient buffers, so the capture borrows them again.
TEST_P(Graphs, KeepTheBuffersThatTheyBorrowFromAnAllocator) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    const Array heap(rank.device, SW_U8, Values(1 << 18));
    auto* next = static_cast<std::byte*>(heap.data());
    sw_allocator allocator = SW_ALLOCATOR_INIT;
    allocator.context = static_cast<void*>(&next);
    allocator.allocate = [](void* context, size_t bytes, size_t, sw_stream, void** data) {
      std::byte*& free = *static_cast<std::byte**>(context);
      *data = std::exchange(free, free + bytes);
      return SW_OK;
    };
    allocator.release = [](void*, void*, size_t, sw_stream) {};
    Decay model(rank, 3);
    model.options.allocator = &allocator;
    model.create(comm);
    model.set_lr(0.5);
    model.queue_step();
    const Graph graph(model.stream, [&] {
      model.queue_step();
      sw::check(sw_engine_free_grads(model, model.stream));
    });
    graph.launch(model.stream);
    model.queue_step();
    graph.launch(model.stream);
    EXPECT_TRUE(same(model.weights(0), Values(kElements, 3)));
    sw::check(sw_engine_wait(model, nullptr));
  });
}

// On two ranks a step multiplies w + 1 by 1 - lr.
TEST_P(Graphs, AStepIsReplayedWithOtherLearningRatesAndBetweenOtherCalls) {
  run_staggered({device()}, [](const Rank& rank, sw_comm* comm) {
    for (const char* preset : {"ddp", "zero1", "zero2", "zero3", "zero3_speed"}) {
      SCOPED_TRACE(preset);
      Decay model(rank, 0);
      sw::check(sw_preset_apply(preset, &model.options));
      model.create(comm);
      const auto expect = [&](double a, double c) {
        EXPECT_TRUE(same(model.weights(0), Values(kElements, a)));
        EXPECT_TRUE(same(model.weights(2), Values(kElements, c)));
      };
      model.set_lr(0.5);
      model.queue_step();
      const Graph graph(model.stream, [&] {
        model.set_lr(0.25);
        model.queue_step();
      });
      expect(31, 31);

      const TestStream other(device());
      rank.pause();
      graph.launch(other);
      for (const double lr : {0.5, 0.0, 0.5}) {
        model.set_lr(lr);
        graph.launch(other);
      }
      expect(5, 5);

      model.set_lr(0.5);
      model.queue_step(1);
      graph.launch(other);
      model.queue_step(1);
      graph.launch(other);
      sw_step_report report = SW_STEP_REPORT_INIT;
      sw::check(sw_engine_wait(model, &report));
      EXPECT_NEAR(report.norm, std::sqrt(kElements * (0.75 * 0.75 + 2 * 3 * 3)), 1e-9);
      expect(-0.625, 0.5);
    }
  });
}

TEST_P(Graphs, WhatCannotBeCapturedIsRefusedWithTheReason) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    const auto expect_refusal = [](const Decay& model, const char* words) {
      const Graph empty(model.stream, [&] {
        EXPECT_TRUE(fails(sw_engine_backward_end(model, model.stream), SW_ERROR_ORDER, {words}));
      });
    };
    Decay model(rank, 2);
    model.create(comm);
    expect_refusal(model, "take one step outside it first");
    model.queue_step();
    sw::check(sw_engine_profile(model, 1));
    expect_refusal(model, "sw_engine_profile");
    sw::check(sw_engine_profile(model, 0));
    model.acquire(0, SW_FORWARD);
    expect_refusal(model, "between steps");
    model.release(0, SW_FORWARD);

    const Graph whole(model.stream, [&] {
      model.queue_step();
      EXPECT_TRUE(fails(sw_engine_wait(model, nullptr), SW_ERROR_ORDER, {"being captured"}));
      const sw_optimizer slower = sgd(0.5);
      EXPECT_TRUE(
          fails(sw_engine_set_optimizer(model, 0, &slower), SW_ERROR_ORDER, {"same settings"}));
    });
    sw::check(sw_engine_wait(model, nullptr));
    const Graph part(model.stream, [&] { model.acquire(0, SW_FORWARD); });
    EXPECT_TRUE(fails(sw_engine_wait(model, nullptr), SW_ERROR_SYSTEM, {"middle of a step"}));

    Decay offloaded(rank, 2);
    offloaded.options.move_params_to_cpu = 1;
    offloaded.create(comm);
    offloaded.queue_step();
    expect_refusal(offloaded, "offloaded");

    Decay weighted(rank, 2);
    weighted.options.weighted = 1;
    weighted.create(comm);
    sw::check(sw_engine_add_weight(weighted, 1));
    weighted.queue_step();
    expect_refusal(weighted, "this step's weights");
  });
}

sw_status sum(const Array& array, sw_comm* comm, sw_stream stream) {
  return sw_all_reduce(array.data(), array.data(), array.count(), SW_BF16, SW_OP_SUM, comm, stream);
}

// The first call is old enough for the watchdog to ask about it during the capture.
TEST_P(Graphs, CollectivesKeepTheirOrderWithThoseOutside) {
  run_connected({device()}, [](const Rank& /*rank*/, sw_comm* comm) {
    const Array array(device(), SW_BF16, Values(100, 1));
    const std::array streams = {TestStream(device()), TestStream(device())};
    sw::check(sum(array, comm, streams[0]));
    const Graph graph(streams[1], [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      for (int i = 0; i < 2; ++i) sw::check(sum(array, comm, streams[1]));
    });
    for (int i = 0; i < 2; ++i) {
      sw::check(sum(array, comm, streams[0]));
      graph.launch(streams[1]);
    }
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(array.read(), Values(100, 128)));
  });
}

TEST_P(Graphs, ARankThatDiesEndsTheOthersReplays) {
  run_connected({device(), 2, kNobody, 1, 1e6}, [](const Rank& rank, sw_comm* comm) {
    Decay model(rank, 3);
    model.create(comm);
    model.queue_step();
    const Graph graph(model.stream, [&] { model.queue_step(); });
    graph.launch(model.stream);
    sw::check(sw_engine_wait(model, nullptr));
    if (rank.rank == 1) raise(SIGKILL);
    graph.launch(model.stream);
    model.stream.sync();
    const sw_optimizer optimizer = sgd(0.5);
    EXPECT_TRUE(fails(sw_engine_set_optimizer(model, 0, &optimizer), SW_ERROR_PEER));
    EXPECT_TRUE(
        fails(sw_engine_wait(model, nullptr), SW_ERROR_PEER, {"rank 1 died", "of a graph"}));
  });
}

TEST_P(Graphs, AReplayThatAPeerLeavesOutEndsAtTheDeadline) {
  const auto has_failed = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({.device = device(), .timeout = 5}, [&](const Rank& rank, sw_comm* comm) {
    const Array array(device(), SW_BF16, {1});
    const TestStream stream(device());
    const Graph graph(stream, [&] { sw::check(sum(array, comm, stream)); });
    if (rank.rank == 0) graph.launch(stream);
    while (rank.rank == 1 && !*has_failed)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_TRUE(
        fails(sw_comm_wait(comm), SW_ERROR_TIMEOUT, {"all_reduce(1 x bf16, sum) of a graph"}));
    *has_failed = true;
  });
}

// The hosts have agreed on both graphs, so only the kernels can notice.
TEST_P(Graphs, RanksThatReplayDifferentOnesGetAnErrorOverP2p) {
  run_ranks({device()}, [](const Rank& rank) {
    setenv("SHARDWISE_TRANSPORT", "p2p", 1);
    const sw::Comm comm = rank.connect();
    const std::array arrays = {Array(device(), SW_BF16, {1}),
                               Array(device(), SW_BF16, Values(50'000, 1))};
    const TestStream stream(device());
    const Graph small(stream, [&] { sw::check(sum(arrays[0], comm.get(), stream)); });
    const Graph large(stream, [&] { sw::check(sum(arrays[1], comm.get(), stream)); });
    (rank.rank == 0 ? small : large).launch(stream);
    EXPECT_TRUE(fails(sw_comm_wait(comm.get()), SW_ERROR_MISMATCH, {"are in different calls"}));
    EXPECT_TRUE(same(arrays[rank.rank].read(), Values(arrays[rank.rank].count(), 1)));
  });
}

}  // namespace
}  // namespace shardwise::test
