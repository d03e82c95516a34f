// What only the p2p transport promises, and when it is chosen.
#include <atomic>
#include <thread>

#include "api/handles.hpp"
#include "core/environment.hpp"
#include "tests/gpu/support.hpp"

namespace shardwise::test {
namespace {

using P2p = OnEachDevice;
RUN_ON_GPUS(P2p);

sw::Comm connect_with(const Rank& rank, const char* transport) {
  transport != nullptr ? setenv("SHARDWISE_TRANSPORT", transport, 1)
                       : unsetenv("SHARDWISE_TRANSPORT");
  return rank.connect();
}

void expect_sum(const Rank& rank, sw_comm* comm) {
  const Array one(rank.device, SW_F32, {1});
  sw::check(sw_all_reduce(one.data(), one.data(), 1, SW_F32, SW_OP_SUM, comm, nullptr));
  sw::check(sw_comm_wait(comm));
  EXPECT_EQ(one.scalar(), rank.size);
}

struct Reduction {
  size_t count;
  sw_dtype dtype;
  sw_op op;
  bool scatters;
  bool is_shared;
  size_t shift = 0;
};

// In place, on values whose sum depends on its order.
Bytes reduce(const Rank& rank, sw_comm* comm, sw_device device, const Reduction& r) {
  const size_t whole = r.count * (r.scatters ? rank.size : 1);
  void* shared = nullptr;
  sw::check(sw_comm_alloc(comm, whole * width_of(r.dtype) + Array::kSlack, &shared));
  const Array array(device, r.dtype, random_values(rank.rank, whole, r.dtype, 3 << rank.rank),
                    r.shift, r.is_shared ? shared : nullptr);
  void* recv = array.data(r.scatters ? rank.rank * r.count : 0);
  rank.pause();
  sw::check((r.scatters ? sw_reduce_scatter : sw_all_reduce)(array.data(), recv, r.count, r.dtype,
                                                             r.op, comm, nullptr));
  sw::check(sw_comm_wait(comm));
  array.bytes();  // Its guards are whole.
  Bytes result = TestStream(device).read(recv, r.count * width_of(r.dtype));
  sw::check(sw_comm_free(comm, shared));
  return result;
}

void expect_same_bits(int ranks, const std::function<std::vector<Reduction>(const Rank&)>& cases) {
  run_ranks({SW_DEVICE_CUDA, ranks, 1}, [&](Rank rank) {
    const sw::Comm gpus = connect_with(rank, "p2p");
    rank.options.device = SW_DEVICE_HOST;
    rank.options.device_index = -1;
    const sw::Comm hosts = sw::make_comm(&rank.options);
    for (const Reduction& r : cases(rank)) {
      const Bytes expected = reduce(rank, hosts.get(), SW_DEVICE_HOST, r);
      EXPECT_TRUE(reduce(rank, gpus.get(), SW_DEVICE_CUDA, r) == expected)
          << r.count << " of type " << r.dtype << ", op " << r.op << ", scatters " << r.scatters;
    }
  });
}

// 140,001 elements take two shots in every type.
TEST_P(P2p, GivesTheBitsOfSharedMemory) {
  for (const int ranks : {2, 3, 4, 8}) {
    expect_same_bits(ranks, [](const Rank& rank) {
      std::vector<Reduction> cases;
      for (const sw_dtype dtype : {SW_F32, SW_BF16, SW_F16, SW_F64}) {
        const bool is_odd = (rank.rank + cases.size() / 4) % 2 == 1;
        cases.push_back({4'099, dtype, SW_OP_AVG, false, true, 1});
        cases.push_back({9'001, dtype, SW_OP_SUM, true, is_odd});
        cases.push_back({140'001, dtype, SW_OP_SUM, false, dtype == SW_F32 || is_odd});
        cases.push_back({70, dtype, SW_OP_PROD, true, false});
      }
      return cases;
    });
  }
}

TEST_P(P2p, TakesTwoShotsInSeveralRoundsOrOnTheBuffersThemselves) {
  expect_same_bits(2, [](const Rank& rank) {
    constexpr size_t kCount = (17 << 20) / 4 + 5;
    return std::vector<Reduction>{{kCount, SW_F32, SW_OP_SUM, false, rank.rank == 0},
                                  {kCount, SW_F32, SW_OP_SUM, false, true}};
  });
}

TEST_P(P2p, SendsMoreThanItsStagingOrFromSharedMemory) {
  run_ranks({device()}, [](const Rank& rank) {
    const sw::Comm comm = connect_with(rank, "p2p");
    constexpr size_t kCount = 600'001;
    void* shared = nullptr;
    sw::check(sw_comm_alloc(comm.get(), 8 * kCount + Array::kSlack, &shared));
    const int other = 1 - rank.rank;
    const Array send(device(), SW_F64, random_values(rank.rank, kCount), 0,
                     other ? shared : nullptr);
    const Array recv(device(), SW_F64, Values(kCount));
    sw::check(sw_send_recv(send.data(), kCount, other, recv.data(), kCount, other, SW_F64,
                           comm.get(), nullptr));
    sw::check(sw_comm_wait(comm.get()));
    EXPECT_TRUE(same(recv.read(), random_values(other, kCount)));
  });
}

TEST_P(P2p, IsTheDefaultForRanksThatShareAGpu) {
  run_ranks({device(), 3}, [](Rank rank) {
    rank.options.device_index = 0;
    const sw::Comm comm = connect_with(rank, nullptr);
    EXPECT_TRUE(comm->is_p2p());
    expect_sum(rank, comm.get());
  });
}

TEST_P(P2p, IsRefusedWithTheReasonAcrossMachinesOrIfRanksDisagree) {
  const auto expect_refusal = [](const Rank& rank, const char* asked, sw_status status,
                                 const char* words) {
    setenv("SHARDWISE_TRANSPORT", asked, 1);
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&rank.options, &comm), status, {words}));
  };
  run_ranks({.device = device(), .machines = {0, 1}}, [&](const Rank& rank) {
    expect_refusal(rank, "p2p", SW_ERROR_UNAVAILABLE, "several machines");
  });
  run_ranks({device()}, [&](const Rank& rank) {
    expect_refusal(rank, rank.pick({"p2p", "nccl"}), SW_ERROR_MISMATCH, "SHARDWISE_TRANSPORT=nccl");
  });
}

TEST_P(P2p, IsNotTheDefaultBetweenGpusAndIsRefusedIfTheyCannotReachEachOther) {
  if (!is_simulated()) GTEST_SKIP() << "it needs the simulator's faults";
  if (env_integer("TEST_GPUS", 1, 1024) == 1) GTEST_SKIP() << "it needs two GPUs";
  for (const auto& fault : {std::pair{"1", "no peer access"}, {"2", "self-check"}}) {
    run_ranks({.device = device(), .timeout = 4}, [&](const Rank& rank) {
      setenv("GPUSIM_PEER_FAULT", fault.first, 1);
      setenv("SHARDWISE_TRANSPORT", "p2p", 1);
      sw_comm* refused = nullptr;
      EXPECT_TRUE(
          fails(sw_comm_create(&rank.options, &refused), SW_ERROR_UNAVAILABLE, {fault.second}));
      const sw::Comm comm = connect_with(rank, nullptr);
      EXPECT_FALSE(comm->is_p2p());
      expect_sum(rank, comm.get());
    });
  }
}

TEST_P(P2p, KeepsMemoryThatAPeerHasMappedAndFreesItLater) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulator counts memory by process";
  const auto has_left = make_visible_to_ranks<std::atomic<bool>>();
  run_ranks({device()}, [&](const Rank& rank) {
    constexpr size_t kBytes = 64 << 20;
    const sw::Comm other = connect_with(rank, "p2p");
    const size_t before = bytes_in_use(device());
    sw::Comm comm = rank.connect();
    comm->allocate(kBytes);
    while (rank.rank == 1 && !*has_left) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    comm.reset();
    EXPECT_EQ(bytes_in_use(device()) >= before + kBytes, rank.rank == 0);
    *has_left = true;
    other->free(other->allocate(1).data());
    EXPECT_EQ(bytes_in_use(device()), before);
  });
}

}  // namespace
}  // namespace shardwise::test
