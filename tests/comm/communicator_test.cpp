// Point-to-point calls, streams, splitting and memory.
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

using Communicator = OnEachDevice;
RUN_ON_EACH_DEVICE(Communicator);

TEST_P(Communicator, SendsAndReceivesEveryTypeAndSize) {
  run_staggered({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device);
    for (const sw_dtype dtype : kAllTypes) {
      for (const size_t count : {0, 1, 70'001}) {
        const Values values = random_values(count, count, dtype, 100);
        const Array array(rank.device, dtype, rank.rank == 2 ? values : Values(count));
        rank.pause();
        if (rank.rank < 2)
          sw::check(sw_recv(array.data(), count, dtype, rank.rank + 1, comm, stream));
        if (rank.rank > 0)
          sw::check(sw_send(array.data(), count, dtype, rank.rank - 1, comm, stream));
        stream.sync();
        ASSERT_TRUE(same(array.read(), values));
      }
    }
  });
}

TEST_P(Communicator, PassesMessagesOfUnequalSizesRoundARing) {
  for (const int size : {1, 2, 3}) {
    run_staggered({device(), size}, [](const Rank& rank, sw_comm* comm) {
      const auto message = [](int from) { return random_values(from, 1 + from * 50'000); };
      const int from = (rank.rank + rank.size - 1) % rank.size;
      const Array send(rank.device, SW_F32, message(rank.rank));
      const Array recv(rank.device, SW_F32, Values(message(from).size()));
      rank.pause();
      sw::check(sw_send_recv(send.data(), send.count(), (rank.rank + 1) % rank.size, recv.data(),
                             recv.count(), from, SW_F32, comm, nullptr));
      sw::check(sw_comm_wait(comm));
      EXPECT_TRUE(same(recv.read(), message(from)));
    });
  }
}

TEST_P(Communicator, LetsNoRankThroughABarrierEarly) {
  const auto arrivals = make_visible_to_ranks<std::atomic<int>>();
  run_staggered({device(), 3}, [&](const Rank& rank, sw_comm* comm) {
    for (int round = 0; round < 20; ++round) {
      rank.pause();
      const int everyone = (*arrivals)++ / rank.size * rank.size + rank.size;
      sw::check(sw_barrier(comm, nullptr));
      sw::check(sw_comm_wait(comm));
      ASSERT_GE(*arrivals, everyone);
    }
  });
}

TEST_P(Communicator, RunsCallsInOrderWhateverTheirStreams) {
  run_staggered({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const std::array streams = {TestStream(rank.device), TestStream(rank.device),
                                TestStream(rank.device, false)};
    const Array array(rank.device, SW_BF16, Values(100, 1));
    for (int i = 0; i < 10; ++i) {
      sw::check(sw_all_reduce(array.data(), array.data(), array.count(), SW_BF16, SW_OP_SUM, comm,
                              streams[(i + rank.rank) % streams.size()]));
    }
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(array.read(), Values(100, 1024)));
  });
}

TEST_P(Communicator, SplitsByColorAndKeyIntoGroupsThatOutliveIt) {
  run_ranks({device(), 4}, [](const Rank& rank) {
    sw::Comm world = rank.connect();
    const auto pair = sw::make<sw::Comm>(sw_comm_split, world.get(), rank.rank % 2, -rank.rank);
    const auto rest = sw::make<sw::Comm>(sw_comm_split, world.get(), rank.pick({-1, 5, 5, 9}), 0);
    world.reset();
    EXPECT_EQ(sw_comm_rank(rest.get()), rank.pick({-1, 0, 1, 0}));
    EXPECT_EQ(sw_comm_size(rest.get()), rank.pick({-1, 2, 2, 1}));

    const Array own(rank.device, SW_I32, {static_cast<double>(rank.rank)});
    const Array both(rank.device, SW_I32, Values(2));
    sw::check(sw_all_gather(own.data(), both.data(), 1, SW_I32, pair.get(), nullptr));
    sw::check(sw_comm_wait(pair.get()));
    EXPECT_TRUE(same(both.read(), rank.values({{2, 0}, {3, 1}, {2, 0}, {3, 1}})));
  });
}

TEST_P(Communicator, AllocatesZeroedMemoryAndSurvivesAskingForTooMuch) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    void* memory = nullptr;
    EXPECT_TRUE(fails(sw_comm_alloc(comm, size_t{1} << 50, &memory), SW_ERROR_MEMORY, {"bytes"}));
    const TestStream stream(rank.device, false);
    for (const size_t bytes : {0, 1000, 1000}) {
      sw::check(sw_comm_alloc(comm, bytes, &memory));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(memory) % 256, 0);
      EXPECT_EQ(stream.read(memory, bytes), Bytes(bytes));
      stream.write(memory, Bytes(bytes, std::byte{1}));
      stream.sync();
      sw::check(sw_comm_free(comm, memory));
    }
    EXPECT_TRUE(fails(sw_comm_free(comm, memory), SW_ERROR_ARGUMENT, {"freed already"}));
  });
}

TEST_P(Communicator, RefusesBadArgumentsAndStaysUsable) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Array a(rank.device, SW_F32, Values(8, 1));
    const auto refuses = [](sw_status status, const char* word) {
      return fails(status, SW_ERROR_ARGUMENT, {word});
    };
    const auto sum = [&](void* send, void* recv, size_t count, sw_op op = SW_OP_SUM) {
      return sw_all_reduce(send, recv, count, SW_F32, op, comm, nullptr);
    };
    EXPECT_TRUE(refuses(sum(nullptr, a.data(), 1), "send is NULL"));
    EXPECT_TRUE(refuses(sum(a.data(), a.data(1), 4), "overlap"));
    EXPECT_TRUE(refuses(sum(a.data(), a.data(), SIZE_MAX), "limit"));
    EXPECT_TRUE(refuses(sum(a.data(), a.data(), 1, sw_op(8)), "sw_op"));
    EXPECT_TRUE(
        refuses(sw_all_gather(a.data(4 - 4 * rank.rank), a.data(), 4, SW_F32, comm, nullptr),
                "this rank's slice"));
    EXPECT_TRUE(refuses(sw_broadcast(a.data(), a.data(), 1, SW_F32, 2, comm, nullptr), "root 2"));
    EXPECT_TRUE(refuses(sw_send(a.data(), 1, SW_F32, rank.rank, comm, nullptr), "itself"));
    EXPECT_TRUE(refuses(sw_recv(a.data(), 1, SW_F32, -1, comm, nullptr), "peer -1"));
    EXPECT_TRUE(refuses(sw_recv(a.data(), 1, SW_F32, 2, comm, nullptr), "peer 2"));
    const auto both_refuse = [&](void* data, size_t count, const char* word) {
      return refuses(sw_send(data, count, SW_F32, 1 - rank.rank, comm, nullptr), word) &&
             refuses(sw_recv(data, count, SW_F32, 1 - rank.rank, comm, nullptr), word);
    };
    EXPECT_TRUE(both_refuse(nullptr, 1, "NULL"));
    EXPECT_TRUE(both_refuse(static_cast<char*>(a.data()) + 1, 1, "align"));
    EXPECT_TRUE(both_refuse(a.data(), SIZE_MAX, "limit"));
    EXPECT_TRUE(refuses(sw_barrier(nullptr, nullptr), "comm is NULL"));
    sw::check(sum(a.data(), a.data(), 8));
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(a.read(), Values(8, 2)));
  });
}

TEST(HostStream, ReturnsAtOnceAndCanBePolledWhileAPeerIsLate) {
  const auto polled = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    while (rank.rank == 1 && !*polled) std::this_thread::yield();
    const sw::HostStream stream = sw::make_host_stream();
    int value = 21;
    sw::check(sw_all_reduce(&value, &value, 1, SW_I32, SW_OP_SUM, comm, stream.get()));
    if (rank.rank == 0) {
      EXPECT_EQ(sw_stream_wait(stream.get(), 0), SW_PENDING);
      EXPECT_EQ(sw_stream_wait(stream.get(), 0.01), SW_PENDING);
      *polled = true;
    }
    EXPECT_EQ(sw_stream_wait(stream.get(), INFINITY), SW_OK);
    EXPECT_EQ(value, 42);
  });
}

TEST(HostStream, FinishesWorkOnAListThatHasBeenDestroyed) {
  const sw::HostStream stream = sw::make_host_stream();
  std::promise<void> gate;
  const auto wait = [](void* promise) {
    static_cast<std::promise<void>*>(promise)->get_future().get();
  };
  sw::check(sw_stream_enqueue(wait, &gate, stream.get()));
  std::array<float, 2> values = {3, 4};
  double norm = 0;
  sw::check(
      sw_norm(sw::make_tensor_list(sw::make_context().get(), {{values.data(), 2, SW_F32, 0}}).get(),
              2, &norm, nullptr, stream.get()));
  gate.set_value();
  EXPECT_EQ(sw_stream_wait(stream.get(), INFINITY), SW_OK);
  EXPECT_EQ(norm, 5);
}

TEST(HostStream, IsToldApartFromAnyOtherPointer) {
  int not_a_stream = 0;
  EXPECT_TRUE(fails(sw_barrier(sw::make_comm().get(), &not_a_stream), SW_ERROR_ARGUMENT,
                    {"sw_stream_create"}));
}

}  // namespace
}  // namespace shardwise::test
