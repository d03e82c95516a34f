// When the host may wait for a GPU, and when it must: over whichever transport is chosen.
#include <atomic>

#include "tests/gpu/model.hpp"

namespace shardwise::test {
namespace {

using Waiting = OnEachDevice;
RUN_ON_GPUS(Waiting);
using SimulatedWaiting = OnTheSimulator;
RUN_ON_GPUS(SimulatedWaiting);

// As in a pipeline, where a stage connects its backward link while a send is still on its way.
TEST_P(Waiting, ACommunicatorIsMadeWhileASendOfAnotherWaits) {
  run_ranks({.device = device(), .timeout = 20}, [](const Rank& rank) {
    const sw::Comm forward = rank.connect();
    const TestStream stream(device());
    const Array value(device(), SW_F32, {rank.rank == 0 ? 5.0 : 0.0});
    if (rank.rank == 0) sw::check(sw_send(value.data(), 1, SW_F32, 1, forward.get(), stream));
    const sw::Comm backward = rank.connect();
    if (rank.rank == 1) sw::check(sw_recv(value.data(), 1, SW_F32, 0, forward.get(), stream));
    sw::check(sw_comm_wait(forward.get()));
    EXPECT_EQ(value.scalar(), 5);
  });
}

// Rank 1 has not begun its pass, so rank 0's reduction cannot end, nor what has joined it start.
TEST_P(Waiting, AStreamThatJoinsAnEngineWaitsForItsReductionsAndTheHostDoesNot) {
  const auto has_looked = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    const Model model(comm, 2, {64}, 1);
    model.queue_step();
    model.wait();
    if (rank.rank == 1) sleep_until([&] { return has_looked->load(); });
    model.queue_pass();
    if (rank.rank == 0) {
      model.stream.sync();
      sw::check(sw_engine_join(model.engine(), model.stream));
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      EXPECT_EQ(cudaStreamQuery(native(model.stream)), cudaErrorNotReady);
      *has_looked = true;
    }
    model.stream.sync();
  });
}

// CUDA would load each kernel at its first launch, and wait there for the stream that is held up.
TEST_P(SimulatedWaiting, AFirstStepLoadsNoKernel) {
  for (const int ranks : {1, 2}) {
    run_connected({device(), ranks}, [](const Rank& /*rank*/, sw_comm* comm) {
      const Model model(comm, 2, {64}, 1);
      const std::shared_ptr<char> gradient = zeros(128);
      const TestStream other(device());
      Gate gate(other);
      model.queue_step(gradient.get());
      model.wait();
      gate.open();
    });
  }
}

// Rank 1 returns from main with a step queued, and destroys nothing. Rank 0 comes to it only then.
TEST_P(Waiting, AProgramThatEndsFinishesItsQueuedWork) {
  for (const int stage : {2, 3}) {
    const auto is_ending = make_visible_to_ranks<std::atomic<bool>>();
    run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
      const Model model(comm, stage, {64}, 1);
      const Array gradient(device(), SW_BF16, Values(64, rank.rank));
      model.queue_step(gradient.data());
      const auto fall_behind = [&] { sleep_until([&] { return rank.rank == 1 || *is_ending; }); };
      if (stage == 2) fall_behind();  // At stage 3 the hosts meet at the end of the pass.
      model.queue_pass(gradient.data());
      fall_behind();
      sw::check(sw_engine_step(model.engine(), nullptr, model.stream));
      if (rank.rank == 1) {
        *is_ending = true;
        std::exit(0);
      }
      sw_step_report report = SW_STEP_REPORT_INIT;
      sw::check(sw_engine_wait(model.engine(), &report));
      EXPECT_EQ(report.norm, 4);
    });
  }
}

TEST_P(Waiting, AProgramThatEndsKeepsItsShardsForARankThatStillReads) {
  const auto is_ending = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({device()}, [&](const Rank& rank, sw_comm* comm) {
    const Model model(comm, 3, {256}, 1);
    const Array gradient(device(), SW_BF16, Values(256, rank.rank));
    model.queue_step(gradient.data());
    if (rank.rank == 1) {
      *is_ending = true;
      std::exit(0);
    }
    sleep_until([&] { return is_ending->load(); });
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    std::vector<float> sums(256);
    sw::check(sw_engine_read(model.engine(), 0, "grad/sum", sums.data(), 1024, model.stream));
    EXPECT_EQ(sums, std::vector<float>(256, 1));
    // It does not wait in silence for a rank that waits for it.
    const sw_status status = sw_barrier(comm, nullptr);
    EXPECT_TRUE(fails(status != SW_OK ? status : sw_comm_wait(comm), SW_ERROR_PEER, {"rank 1"}));
  });
}

TEST_P(Waiting, AProgramThatFailsDoesNotWaitForItsPeers) {
  run_connected({device(), 2, kNobody, 1, kForever}, [&](const Rank& rank, sw_comm* comm) {
    if (rank.rank == 1) {
      sw::check(sw_barrier(comm, nullptr));
      std::exit(1);
    }
    const Array value(device(), SW_F32, {0});
    const sw_status status = sw_recv(value.data(), 1, SW_F32, 1, comm, nullptr);
    EXPECT_TRUE(fails(status != SW_OK ? status : sw_comm_wait(comm), SW_ERROR_PEER, {"rank 1"}));
  });
}

}  // namespace
}  // namespace shardwise::test
