// What the NCCL transport does about NCCL's habits: connections that are made at their first use
// and take memory, a thread for each call, and an abort that waits for the whole GPU.
#include <sys/syscall.h>

#include <atomic>
#include <filesystem>

#include "api/handles.hpp"
#include "tests/gpu/model.hpp"
#include "tests/gpu/report.hpp"

namespace {
thread_local int yields = 0;
}

// Takes the place of the C library's, in order to count.
extern "C" [[gnu::visibility("default")]] int sched_yield() noexcept {
  ++yields;
  return static_cast<int>(syscall(SYS_sched_yield));
}

namespace shardwise::test {
namespace {

using Nccl = OnEachDevice;
RUN_ON_GPUS(Nccl);
using SimulatedNccl = OnTheSimulator;
RUN_ON_GPUS(SimulatedNccl);

sw::Comm connect_nccl(const Rank& rank) {
  setenv("SHARDWISE_TRANSPORT", "nccl", 1);
  return rank.connect();
}

sw_status start_sum(sw_comm* comm, const Array& array, sw_stream stream = nullptr) {
  return sw_all_reduce(array.data(), array.data(), array.count(), SW_F32, SW_OP_SUM, comm, stream);
}

// The other ranks make no call until rank 0 has queued all of its own.
TEST_P(Nccl, QueuesTheFirstCallOfEachKindWithoutItsPeers) {
  const auto has_queued = make_visible_to_ranks<std::atomic<bool>>();
  run_ranks({device(), 3}, [&](const Rank& rank) {
    const sw::Comm owner = connect_nccl(rank);
    sw_comm* comm = owner.get();
    constexpr size_t kLarge = 1 << 19;
    const std::array buffers = {zeros(12 * kLarge), zeros(12 * kLarge)};
    void* in = buffers[0].get();
    void* out = buffers[1].get();
    if (rank.rank != 0) sleep_until([&] { return has_queued->load(); });
    for (const size_t count : {size_t{1}, kLarge}) {
      sw::check(sw_all_reduce(in, out, count, SW_F32, SW_OP_SUM, comm, nullptr));
      sw::check(sw_reduce_scatter(in, out, count, SW_F32, SW_OP_SUM, comm, nullptr));
      sw::check(sw_all_gather(in, out, count, SW_F32, comm, nullptr));
      sw::check(sw_broadcast(in, out, count, SW_F32, 1, comm, nullptr));
      sw::check(sw_gather(in, out, count, SW_F32, 2, comm, nullptr));
      sw::check(sw_scatter(in, out, count, SW_F32, 0, comm, nullptr));
      sw::check(sw_all_to_all(in, out, count, SW_F32, comm, nullptr));
    }
    sw::check(sw_all_reduce(in, out, 9, SW_BF16, SW_OP_MAX, comm, nullptr));
    sw::check(sw_send_recv(in, 1, (rank.rank + 1) % 3, out, 1, (rank.rank + 2) % 3, SW_F32, comm,
                           nullptr));
    *has_queued = true;
    sw::check(sw_comm_wait(comm));
  });
}

// Rank 1 has no gradient for the first bucket, so it reduces only at the end of the pass.
TEST_P(Nccl, ReducesInAFirstPassThatHasCollectivesOfItsOwn) {
  run_ranks({.device = device(), .timeout = 20}, [](const Rank& rank) {
    const sw::Comm comm = connect_nccl(rank);
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.bucket_bytes = 1;
    const Model model(comm.get(), 1, {64, 64, 64}, 1, options);
    const Array gradient(device(), SW_F32, Values(64, 1));
    const Array own(device(), SW_F32, {1});
    for (const size_t param : {2, 1, 0}) {
      if (rank.rank == 0 || param != 2) {
        sw::check(sw_engine_add_grad(model.engine(), param, gradient.data(), SW_F32, model.stream));
        sw::check(sw_engine_grad_ready(model.engine(), param, model.stream));
      }
      sw::check(start_sum(comm.get(), own, model.stream));
      sw::check(sw_comm_wait(comm.get()));
    }
    sw::check(sw_engine_backward_end(model.engine(), model.stream));
    sw::check(sw_engine_step(model.engine(), nullptr, model.stream));
    sw_step_report report = SW_STEP_REPORT_INIT;
    sw::check(sw_engine_wait(model.engine(), &report));
    EXPECT_DOUBLE_EQ(report.norm, std::sqrt(64 * (1 + 1 + 0.25)));
  });
}

TEST_P(Nccl, KeepsTheOrderOfThePerThreadStream) {
  run_ranks({device()}, [](const Rank& rank) {
    const sw::Comm comm = connect_nccl(rank);
    const Array input(device(), SW_F32, {1, 10});
    const Array array(device(), SW_F32, {0, 0});
    const Array output(device(), SW_F32, {0, 0});
    const auto copy = [](const Array& to, const Array& from) {
      ok(cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDefault,
                         cudaStreamPerThread));
    };
    copy(array, input);
    sw::check(start_sum(comm.get(), array, cudaStreamPerThread));
    copy(output, array);
    ok(cudaStreamSynchronize(cudaStreamPerThread));
    EXPECT_TRUE(same(output.read(), {2, 20}));
  });
}

TEST_P(SimulatedNccl, GivesTheCoreToTheThreadThatLaunchesACall) {
  run_ranks({device()}, [](const Rank& rank) {
    const sw::Comm comm = connect_nccl(rank);
    const Array array(device(), SW_F32, {1});
    const int before = yields;
    sw::check(start_sum(comm.get(), array));
    EXPECT_GT(yields, before);
    sw::check(sw_comm_wait(comm.get()));
  });
}

// Version 2.26 must not be non-blocking, and versions before 2.28 have no revoke.
TEST_P(SimulatedNccl, ReportsADeadRankWhileOtherWorkHoldsUpTheGpu) {
  for (const char* version : {"22602", "22705", "22809"}) {
    const auto is_stuck = make_visible_to_ranks<std::atomic<bool>>();
    run_ranks({device(), 2, kNobody, 1, kForever}, [&](const Rank& rank) {
      setenv("GPUSIM_NCCL_VERSION", version, 1);
      const sw::Comm comm = connect_nccl(rank);
      const Array array(device(), SW_F32, {1});
      const TestStream ours(device());
      const TestStream theirs(device());
      if (rank.rank == 1) {
        sleep_until([&] { return is_stuck->load(); });
        _exit(0);
      }
      Gate gate(theirs);
      sw::check(start_sum(comm.get(), array, ours));
      *is_stuck = true;
      EXPECT_TRUE(fails(sw_comm_wait(comm.get()), SW_ERROR_PEER, {"rank 1 died"})) << version;
      gate.open();
    });
  }
}

TEST_P(SimulatedNccl, TakesAllOfAnEnginesMemoryAtCreationAsPlanned) {
  for (const int ranks : {2, 4}) {
    run_ranks({device(), ranks}, [](const Rank& rank) {
      const sw::Comm comm = connect_nccl(rank);
      for (const int stage : {2, 3}) {
        constexpr size_t kCount = 300'000;
        const size_t before = bytes_in_use(device());
        const Model model(comm.get(), stage, {kCount, 64}, 1);
        const size_t taken = bytes_in_use(device()) - before;
        const sw_memory_report& plan = model.plan;
        EXPECT_NEAR(taken, plan.weights + plan.gradients + plan.optimizer + plan.buffers, 1 << 16);

        model.queue_step();
        std::vector<float> whole(kCount);
        sw::check(sw_engine_get_tensor(model.engine(), 0, "master", whole.data(), 4 * kCount, 1,
                                       model.stream));
        EXPECT_EQ(bytes_in_use(device()) - before, taken);
      }
    });
  }
}

// Rank 1 has not begun its update, so none of rank 0's all-gathers can end.
TEST_P(SimulatedNccl, UpdatesLaterBucketsWhileTheFirstIsGathered) {
  run_ranks({device()}, [&](const Rank& rank) {
    const std::string gate = testing::TempDir() + "gather gate " + std::to_string(getpid());
    setenv("GPUSIM_GATHER_GATE", gate.c_str(), 1);
    Report report;
    const sw::Comm comm = connect_nccl(rank);
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.bucket_bytes = 1;
    const Model model(comm.get(), 2, {128, 128, 128}, 1, options);
    model.queue_pass();
    sw::check(sw_engine_norm(model.engine(), nullptr, model.stream));
    std::filesystem::create_directory(gate);
    sw::check(sw_engine_update(model.engine(), nullptr, model.stream));
    size_t updates = 0;
    sleep_until(
        [&] { return (updates += launches_of(report.news(), "update_kernel").size()) == 3; });
    std::filesystem::remove(gate);
    model.wait();
  });
}

TEST_P(SimulatedNccl, TakesLittleMemoryForALightweightCommunicatorAndItsSplits) {
  run_ranks({device(), 3}, [](Rank rank) {
    rank.options.lightweight = 1;
    const sw::Comm whole = connect_nccl(rank);
    const size_t before = bytes_in_use(device());
    const sw::Comm comm = sw::make<sw::Comm>(sw_comm_split, whole.get(), 0, 0);
    // Staging, and one channel each of the ring, the tree and NVLS.
    EXPECT_NEAR(bytes_in_use(device()) - before, (16 + 12 + 12 + 6) << 20, 1 << 10);

    // Each end of a pair connects both directions, whichever it uses first.
    const Array value(device(), SW_F32, {rank.rank + 5.0});
    const Array back(device(), SW_F32, {0});
    if (rank.rank == 0) {
      sw::check(sw_send_recv(value.data(), 1, 1, back.data(), 1, 1, SW_F32, comm.get(), nullptr));
    } else if (rank.rank == 1) {
      sw::check(sw_recv(back.data(), 1, SW_F32, 0, comm.get(), nullptr));
      sw::check(sw_send(back.data(), 1, SW_F32, 0, comm.get(), nullptr));
    }
    sw::check(sw_comm_wait(comm.get()));
    EXPECT_EQ(back.scalar(), rank.rank < 2 ? 5 : 0);
  });
}

TEST_P(SimulatedNccl, GivesWayToP2pIfItCannotBeUsed) {
  run_ranks({device()}, [](const Rank& rank) {
    if (rank.rank == 1) setenv("GPUSIM_NCCL_VERSION", "21212", 1);
    setenv("SHARDWISE_TRANSPORT", "nccl", 1);
    sw_comm* refused = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&rank.options, &refused), SW_ERROR_UNAVAILABLE,
                      {"on rank 1", "older than 2.14"}));
    unsetenv("SHARDWISE_TRANSPORT");
    EXPECT_TRUE(rank.connect()->is_p2p());
  });
}

// A ring passes each slice on once, whatever the machines. Sends to every peer would not.
TEST_P(SimulatedNccl, Sums16BitGradientsInOneReduceScatterOfTwiceTheirBytes) {
  run_ranks({device(), 4}, [](const Rank& rank) {
    Report report;
    const sw::Comm comm = connect_nccl(rank);
    constexpr size_t kCount = 4096;
    const Model model(comm.get(), 2, {kCount}, 1);
    // In bf16, 256 + 1 is 256.
    const Array gradient(device(), SW_BF16, Values(kCount, rank.rank == 0 ? 256 : 1));
    report.news();
    model.queue_step(gradient.data());
    sw_step_report step = SW_STEP_REPORT_INIT;
    sw::check(sw_engine_wait(model.engine(), &step));
    EXPECT_DOUBLE_EQ(step.norm, 64 * 259.0 / 4);

    std::map<std::string, size_t> bytes;
    for (const nlohmann::json& line : report.news()) {
      if (line["type"] == "nccl") bytes[line["api"]] += line["bytes"].get<size_t>();
    }
    bytes.erase("ncclAllReduce");  // Of the norm.
    const size_t slice = 2 * kCount / 4;
    EXPECT_EQ(bytes, (decltype(bytes){{"ncclAllGather", slice}, {"ncclReduceScatter", 2 * slice}}));
  });
}

// The last arrangement has no two levels, since its machines differ in size.
TEST_P(SimulatedNccl, SumsAndGathersOnRanksThatAreSpreadInAnyWay) {
  for (const std::vector<int>& machines :
       {std::vector{0, 0, 0, 1, 1, 1}, {0, 1, 2, 0, 1, 2}, {0, 1, 1, 0, 2, 2}, {0, 0, 1}}) {
    const int size = static_cast<int>(machines.size());
    run_ranks({.device = device(), .size = size, .machines = machines}, [](Rank rank) {
      rank.options.lightweight = 1;
      const auto comm = connect_nccl(rank)->split(0, 0, Workload::kEngine);
      const TestStream stream(device());
      const auto input = [&](int of) { return random_values(of, 64 * rank.size, SW_I32, 20); };
      Values sums(input(0).size());
      for (int of = 0; of < rank.size; ++of) {
        std::ranges::transform(sums, input(of), sums.begin(), std::plus());
      }
      comm->reserve_sources(sums.size());
      for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
        const Array own(device(), dtype, input(rank.rank));
        const Array all(device(), SW_F32, Values(sums.size()));
        comm->with_sources({own.data(), own.count(), static_cast<Dtype>(dtype)}, "", {stream},
                           [&](const PeerBuffers& sum) {
                             stream.copy(all.data(64 * rank.rank), sum.data[0], 64 * sizeof(float));
                           });
        comm->with_destinations({all.data(), all.count(), Dtype::kF32}, "", {stream},
                                [](const PeerBuffers& /*peers*/) {});
        EXPECT_TRUE(same(all.read(stream), sums));
      }
    });
  }
}

// Each of the three machines has two ranks. A call's bytes are those of one of its ranks' parts.
TEST_P(SimulatedNccl, SendsOnlyEachMachinesSumsBetweenMachines) {
  for (const int shard_ranks : {6, 2}) {
    run_ranks({.device = device(), .size = 6, .machines = {0, 0, 1, 1, 2, 2}}, [&](Rank rank) {
      Report report;
      rank.options.lightweight = 1;
      const sw::Comm comm = connect_nccl(rank);
      sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
      options.shard_ranks = shard_ranks;
      constexpr size_t kCount = 6 * 1024;
      const Model model(comm.get(), 3, {kCount}, 1, options);
      const Array gradient(device(), SW_BF16, Values(kCount, rank.rank));
      report.news();
      model.queue_step(gradient.data());
      sw_step_report step = SW_STEP_REPORT_INIT;
      sw::check(sw_engine_wait(model.engine(), &step));
      EXPECT_NEAR(step.norm, std::sqrt(kCount) * 2.5, 1e-4);

      // By the number of ranks, what this one has put into reductions.
      std::map<int, size_t> summed;
      for (const nlohmann::json& line : report.news()) {
        if (line["type"] != "nccl") continue;
        const size_t bytes = line["bytes"];
        const int ranks = line["ranks"];
        if (line["api"] == "ncclReduce") summed[ranks] += bytes;
        if (line["api"] == "ncclReduceScatter") summed[ranks] += ranks * bytes;
      }
      EXPECT_EQ(summed, (decltype(summed){{2, 4 * kCount}, {3, 4 * kCount / 2}}));
    });
  }
}

}  // namespace
}  // namespace shardwise::test
