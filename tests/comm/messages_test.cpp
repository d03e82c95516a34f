// Tagged messages, and groups of calls.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <random>
#include <thread>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

sw::Request isend(const Array& array, int to, int64_t tag, sw_comm* comm,
                  sw_stream stream = nullptr) {
  return sw::make<sw::Request>(sw_isend, array.data(), array.count(), SW_F32, to, tag, comm,
                               stream);
}

sw::Request irecv(const Array& array, int from, int64_t tag, sw_comm* comm,
                  sw_stream stream = nullptr) {
  return sw::make<sw::Request>(sw_irecv, array.data(), array.count(), SW_F32, from, tag, comm,
                               stream);
}

sw_status finish(const sw::Request& request) { return sw_request_wait(request.get(), INFINITY); }

sw_status barrier(sw_comm* comm) {
  const sw_status status = sw_barrier(comm, nullptr);
  return status != SW_OK ? status : sw_comm_wait(comm);
}

// The message of a given number between two ranks. The sizes reach an empty message, one that fits
// in its offer, one chunk, and several.
Values message(const Rank& rank, int from, int to, int number) {
  const std::array<size_t, 4> counts = {0, 5, 700,
                                        rank.device == SW_DEVICE_HOST ? 90'001U : 5'001U};
  return random_values(from * 1000 + to * 100 + number, counts[(from + to + number) % 4]);
}

// One end of a message, with what its array must hold at last.
struct End {
  bool is_send;
  int peer;
  int number;
  Array array;
  Values expected;
};

// Both ends of `each` messages with every other rank, in the order of their numbers.
std::vector<End> all_ends(const Rank& rank, int each) {
  std::vector<End> ends;
  for (int number = 0; number < each; ++number) {
    for (int peer = 0; peer < rank.size; ++peer) {
      if (peer == rank.rank) continue;
      const Values out = message(rank, rank.rank, peer, number);
      const Values in = message(rank, peer, rank.rank, number);
      ends.push_back({true, peer, number, Array(rank.device, SW_F32, out), out});
      ends.push_back({false, peer, number, Array(rank.device, SW_F32, Values(in.size())), in});
    }
  }
  return ends;
}

// Every rank posts its ends in an order of its own, with a collective in the middle.
void post_in_any_order(const Rank& rank, sw_comm* comm) {
  std::vector<End> ends = all_ends(rank, 4);
  std::shuffle(ends.begin(), ends.end(), std::mt19937(rank.rank));
  std::vector<sw::Request> requests;
  for (const End& end : ends) {
    const int64_t tag = int64_t{end.number} << 40;
    requests.push_back((end.is_send ? isend : irecv)(end.array, end.peer, tag, comm, nullptr));
    if (requests.size() == ends.size() / 2) sw::check(barrier(comm));
  }
  for (size_t i = 0; i < ends.size(); ++i) {
    sw::check(finish(requests[i]));
    EXPECT_TRUE(same(ends[i].array.read(), ends[i].expected));
  }
}

using TaggedMessages = OnEachDevice;
RUN_ON_EACH_DEVICE(TaggedMessages);

TEST_P(TaggedMessages, MatchByTagInAnyOrderAndAroundCollectives) {
  for (const int size : {2, 4}) run_connected({device(), size, 1}, post_in_any_order);
}

TEST(Hierarchy, CarriesTaggedMessagesWithinAndBetweenMachines) {
  run_connected({.size = 5, .machines = {0, 1, 1, 2, 0}}, post_in_any_order);
}

TEST_P(TaggedMessages, OfOneTagMatchInOrderAndNeverAPlainReceive) {
  run_staggered({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const std::vector<End> ends = all_ends(rank, 6);
    std::vector<sw::Request> requests;
    requests.reserve(ends.size());
    rank.pause();
    for (const End& end : ends) {
      requests.push_back((end.is_send ? isend : irecv)(end.array, end.peer, 0, comm, nullptr));
    }
    const Array plain(rank.device, SW_F32, rank.values({{9}, {0}}));
    sw::check(rank.rank == 0 ? sw_send(plain.data(), 1, SW_F32, 1, comm, nullptr)
                             : sw_recv(plain.data(), 1, SW_F32, 0, comm, nullptr));
    sw::check(sw_comm_wait(comm));
    for (const sw::Request& request : requests) sw::check(finish(request));
    for (const End& end : ends) EXPECT_TRUE(same(end.array.read(), end.expected));
    EXPECT_EQ(plain.scalar(), 9);
  });
}

TEST_P(TaggedMessages, MoveWhileTheirRankIsInACollective) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Values values = message(rank, 0, 1, 2);
    for (const int waiter : {0, 1}) {
      const Array array(rank.device, SW_F32, rank.rank == 0 ? values : Values(values.size()));
      const sw::Request request =
          (rank.rank == 0 ? isend : irecv)(array, 1 - rank.rank, 3, comm, {});
      if (rank.rank == waiter) sw::check(finish(request));
      sw::check(barrier(comm));
      sw::check(finish(request));
      EXPECT_TRUE(same(array.read(), values));
    }
  });
}

TEST_P(TaggedMessages, FollowTheWorkOnTheirStreams) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device);
    for (const size_t count : {1, 3'000}) {
      for (const int late : {0, 1}) {
        const Array array(rank.device, SW_F32, Values(count));
        if (rank.rank == late) stream.stall(std::chrono::milliseconds(30));
        stream.write(array.data(), encode(SW_F32, Values(count, rank.pick({5, -1}))));
        sw::check(finish((rank.rank == 0 ? isend : irecv)(array, 1 - rank.rank, 0, comm, stream)));
        stream.sync();
        EXPECT_TRUE(same(array.read(), Values(count, 5)));
      }
    }
  });
}

TEST_P(TaggedMessages, MayStayOpenForLongerThanTheTimeoutIfNobodyWaits) {
  run_ranks({device(), 2}, [](const Rank& rank) {
    const sw::Comm patient = rank.connect();
    Rank hasty = rank;
    hasty.options.timeout = 2;
    sw::check(barrier(patient.get()));
    const sw::Comm comm = hasty.connect();
    const Array array(rank.device, SW_F32, rank.values({{0}, {4}}));
    sw::Request request = rank.rank == 0 ? irecv(array, 1, 0, comm.get()) : nullptr;
    if (rank.rank == 0) {
      EXPECT_EQ(sw_request_wait(request.get(), 0.01), SW_PENDING);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2200));
    sw::check(barrier(patient.get()));
    if (rank.rank == 1) request = isend(array, 0, 0, comm.get());
    EXPECT_EQ(finish(request), SW_OK);
    EXPECT_EQ(array.scalar(), 4);
  });
}

TEST_P(TaggedMessages, NameBothSidesOfAWrongCount) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, rank.values({{1, 2, 3}, {0, 0}}));
    sw_request* raw = nullptr;
    sw_status status = rank.rank == 0
                           ? sw_isend(array.data(), 3, SW_F32, 1, 7, comm, nullptr, &raw)
                           : sw_irecv(array.data(), 2, SW_F32, 0, 7, comm, nullptr, &raw);
    const sw::Request request(raw);
    if (status == SW_OK) status = finish(request);
    EXPECT_TRUE(fails(status, SW_ERROR_MISMATCH,
                      {"rank 0 sent 3 x f32 with tag 7, but rank 1 expected 2 x f32"}));
    EXPECT_TRUE(same(array.read(), rank.values({{1, 2, 3}, {0, 0}})));
  });
}

// Each side in turn is the one that waits.
TEST_P(TaggedMessages, NameBothSidesOfAWrongTag) {
  for (const int slower : {0, 1}) {
    run_connected({.device = device(), .timeout = 2}, [&](const Rank& rank, sw_comm* comm) {
      const Array array(rank.device, SW_F32, {1});
      const auto request = rank.rank == 0 ? isend(array, 1, 7, comm) : irecv(array, 0, 5, comm);
      if (rank.rank == slower) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      EXPECT_TRUE(fails(finish(request), SW_ERROR_TIMEOUT,
                        {"a send to rank 1 with tag 7", "a receive from rank 0 with tag 5"}));
    });
  }
}

TEST_P(TaggedMessages, RefuseBadTagsAndPeersAndGoOn) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, {1});
    sw_request* request = nullptr;
    const auto send = [&](int to, int64_t tag) {
      return sw_isend(array.data(), 1, SW_F32, to, tag, comm, nullptr, &request);
    };
    EXPECT_TRUE(fails(send(1 - rank.rank, -1), SW_ERROR_ARGUMENT, {"tag", "is -1"}));
    EXPECT_TRUE(fails(send(2, 0), SW_ERROR_ARGUMENT, {"peer 2 is not one of the 2 ranks"}));
    EXPECT_TRUE(fails(send(rank.rank, 0), SW_ERROR_ARGUMENT, {"itself"}));
    EXPECT_EQ(barrier(comm), SW_OK);
  });
}

TEST_P(TaggedMessages, AreSentBeforeTheirCommunicatorGoesAndUnmatchedReceivesAreCancelled) {
  run_ranks({device(), 2}, [](const Rank& rank) {
    sw::Comm comm = rank.connect();
    const Values values = message(rank, 0, 1, 2);
    const Array array(rank.device, SW_F32, rank.rank == 0 ? values : Values(values.size()));
    const Array spare(rank.device, SW_F32, {0});
    const sw::Request unmatched = irecv(spare, 1 - rank.rank, 1, comm.get());
    sw::check(barrier(comm.get()));
    if (rank.rank == 0) {
      isend(array, 1, 0, comm.get()).reset();
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      sw::check(finish(irecv(array, 0, 0, comm.get())));
    }
    comm.reset();
    EXPECT_TRUE(same(array.read(), values));
    EXPECT_TRUE(fails(finish(unmatched), SW_ERROR_PEER, {"before a send had matched"}));
  });
}

TEST_P(TaggedMessages, ThatNoRankReceivesDoNotHoldUpClosing) {
  for (const int size : {2, 3}) {
    run_ranks({.device = device(), .size = size, .timeout = kForever}, [](const Rank& rank) {
      sw::Comm comm = rank.connect();
      const Array array(rank.device, SW_F32, {1});
      sw_request* raw = nullptr;
      // A slow rank may find that the others have failed already.
      sw_status status = sw_isend(array.data(), 1, SW_F32, (rank.rank + 1) % rank.size, 6,
                                  comm.get(), nullptr, &raw);
      const sw::Request request(raw);
      comm.reset();
      if (status == SW_OK) status = finish(request);
      EXPECT_TRUE(fails(status, SW_ERROR_MISMATCH, {"is leaving", "with tag 6"}));
    });
  }
}

TEST_P(TaggedMessages, CountTheTimeOnceIfManyThreadsWait) {
  run_connected({.device = device(), .timeout = 10}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, {1});
    if (rank.rank == 1) std::this_thread::sleep_for(std::chrono::seconds(1));
    const sw::Request request = (rank.rank == 0 ? irecv : isend)(array, 1 - rank.rank, 0, comm, {});
    std::vector<std::jthread> waiters(16);
    for (std::jthread& each : waiters)
      each = std::jthread([&] { EXPECT_EQ(finish(request), SW_OK); });
  });
}

TEST_P(TaggedMessages, ArriveWhileTheyArePolledWithoutAPause) {
  run_connected({.device = device(), .timeout = 10}, [](const Rank& rank, sw_comm* comm) {
    for (int number = 0; number < 8; ++number) {
      const Values values = message(rank, 0, 1, number);
      const Array array(rank.device, SW_F32, rank.rank == 0 ? values : Values(values.size()));
      const sw::Request request =
          (rank.rank == 0 ? isend : irecv)(array, 1 - rank.rank, 0, comm, {});
      sw_status status = SW_PENDING;
      while (status == SW_PENDING) status = sw_request_wait(request.get(), 0);
      sw::check(status);
      EXPECT_TRUE(same(array.read(), values));
    }
  });
}

TEST_P(TaggedMessages, EndWhenTheirPeerLeavesOrAborts) {
  for (const bool aborts : {false, true}) {
    run_ranks({.device = device(), .timeout = kForever}, [&](const Rank& rank) {
      const sw::Comm comm = rank.connect();
      const Array array(rank.device, SW_F32, {1});
      const sw::Request request = rank.rank == 0 ? irecv(array, 1, 2, comm.get()) : nullptr;
      const sw_status status = barrier(comm.get());
      if (rank.rank == 1) {
        sw::check(aborts ? sw_comm_abort(comm.get()) : status);
        return;
      }
      const char* cause = aborts ? "rank 1 aborted" : "rank 1 destroyed its communicator";
      EXPECT_TRUE(fails(finish(request), SW_ERROR_PEER, {cause}));
    });
  }
}

TEST_P(TaggedMessages, NameAPeerThatIsKilled) {
  run_connected(
      {.device = device(), .victim = 1, .timeout = kForever}, [](const Rank& rank, sw_comm* comm) {
        const Array array(rank.device, SW_F32, {1});
        sw::check(finish((rank.rank == 0 ? isend : irecv)(array, 1 - rank.rank, 0, comm, {})));
        if (rank.rank == 1) raise(SIGKILL);
        EXPECT_TRUE(fails(finish(isend(array, 1, 2, comm)), SW_ERROR_PEER,
                          {"rank 1", "a send to rank 1 with tag 2"}));
      });
}

TEST(SharedMemory, TakesOneThreadAndNoDescriptorForAnyNumberOfPeersAndTags) {
  run_connected({SW_DEVICE_HOST, 4}, [](const Rank& rank, sw_comm* comm) {
    const auto entries = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    std::thread([] {}).join();  // A sanitizer starts a thread of its own with the first.
    const auto descriptors = entries("/proc/self/fd");
    const auto threads = entries("/proc/self/task");
    post_in_any_order(rank, comm);
    EXPECT_EQ(entries("/proc/self/fd"), descriptors);
    EXPECT_LE(entries("/proc/self/task"), threads + 1);
  });
}

sw_status start(const End& end, sw_comm* comm, sw_stream stream) {
  const Array& array = end.array;
  return end.is_send ? sw_send(array.data(), array.count(), SW_F32, end.peer, comm, stream)
                     : sw_recv(array.data(), array.count(), SW_F32, end.peer, comm, stream);
}

using Groups = OnEachDevice;
RUN_ON_EACH_DEVICE(Groups);

TEST_P(Groups, RunSendsAndReceivesTogetherWithTheirCollectivesOnAnyStreams) {
  run_connected({device(), 4, 2}, [](const Rank& rank, sw_comm* comm) {
    const std::array streams = {TestStream(rank.device), TestStream(rank.device)};
    const std::vector<End> ends = all_ends(rank, 3);
    const Array own(rank.device, SW_F32, {0});
    const Array copy(rank.device, SW_F32, {0});
    const Array total(rank.device, SW_F32, {1});
    streams[0].lag();
    streams[0].write(own.data(), encode(SW_F32, {8}));

    sw::check(sw_group_start(comm));
    sw::check(sw_send(own.data(), 1, SW_F32, rank.rank, comm, streams[0]));
    for (const End& end : ends) sw::check(start(end, comm, streams[end.number % 2]));
    sw::check(sw_group_start(comm));
    sw::check(sw_all_reduce(total.data(), total.data(), 1, SW_F32, SW_OP_SUM, comm, streams[1]));
    sw::check(sw_group_end(comm));
    sw::check(sw_recv(copy.data(), 1, SW_F32, rank.rank, comm, streams[1]));
    sw::check(sw_group_end(comm));

    for (const End& end : ends) {
      EXPECT_TRUE(same(end.array.read(streams[end.number % 2]), end.expected));
    }
    EXPECT_TRUE(same(copy.read(streams[1]), {8}));
    EXPECT_TRUE(same(total.read(streams[1]), {4}));
  });
}

// Rank 1 takes its message only after rank 2 has got the other, which rank 0 lists second.
TEST_P(Groups, MatchRanksThatHaveNoGroupInAnyOrder) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, rank.values({{1, 2}, {0, 0}, {0, 0}}));
    if (rank.rank == 0) {
      sw::check(sw_group_start(comm));
      for (const int to : {1, 2}) sw::check(sw_send(array.data(to - 1), 1, SW_F32, to, comm, {}));
      sw::check(sw_group_end(comm));
    } else if (rank.rank == 2) {
      sw::check(sw_recv(array.data(1), 1, SW_F32, 0, comm, nullptr));
      sw::check(sw_send(array.data(1), 1, SW_F32, 1, comm, nullptr));
    } else {
      sw::check(sw_recv(array.data(1), 1, SW_F32, 2, comm, nullptr));
      sw::check(sw_recv(array.data(0), 1, SW_F32, 0, comm, nullptr));
    }
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(array.read(), rank.values({{1, 2}, {1, 2}, {0, 2}})));
  });
}

TEST_P(Groups, TakeMoreMessagesThanOneKernelDoes) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Array out(rank.device, SW_F32, random_values(rank.rank, 70));
    const Array in(rank.device, SW_F32, Values(70));
    sw::check(sw_group_start(comm));
    for (size_t i = 0; i < 70; ++i)
      sw::check(sw_send(out.data(i), 1, SW_F32, 1 - rank.rank, comm, {}));
    for (size_t i = 0; i < 70; ++i)
      sw::check(sw_recv(in.data(i), 1, SW_F32, 1 - rank.rank, comm, {}));
    sw::check(sw_group_end(comm));
    sw::check(sw_comm_wait(comm));
    EXPECT_TRUE(same(in.read(), random_values(1 - rank.rank, 70)));
  });
}

TEST_P(Groups, ThatAreUsedWronglyAreRefusedAndRunNothing) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, {1, 2});
    EXPECT_TRUE(fails(sw_group_end(comm), SW_ERROR_ORDER, {"without sw_group_start"}));
    sw::check(sw_group_start(comm));
    sw::check(sw_all_reduce(array.data(), array.data(), 2, SW_F32, SW_OP_SUM, comm, nullptr));
    sw::check(sw_send(array.data(), 2, SW_F32, 1 - rank.rank, comm, nullptr));
    sw::check(sw_recv(array.data(1), 1, SW_F32, 1 - rank.rank, comm, nullptr));
    void* memory = nullptr;
    EXPECT_TRUE(fails(sw_comm_wait(comm), SW_ERROR_ORDER, {"sw_group_end first"}));
    EXPECT_TRUE(fails(sw_comm_alloc(comm, 8, &memory), SW_ERROR_ORDER, {"sw_group_end first"}));
    EXPECT_TRUE(
        fails(sw_group_end(comm), SW_ERROR_ARGUMENT, {"a send to", "a receive", "overlap"}));
    EXPECT_EQ(barrier(comm), SW_OK);
    EXPECT_TRUE(same(array.read(), {1, 2}));
  });
}

TEST_P(Groups, ThatDoNotMatchNameBothSides) {
  run_connected({.device = device(), .timeout = 2}, [](const Rank& rank, sw_comm* comm) {
    const Array array(rank.device, SW_F32, {1});
    sw::check(sw_group_start(comm));
    sw::check(sw_send(array.data(), 1, SW_F32, 1 - rank.rank, comm, nullptr));
    sw_status status = sw_group_end(comm);
    if (status == SW_OK) status = sw_comm_wait(comm);
    EXPECT_TRUE(fails(status, SW_ERROR_TIMEOUT, {"a send to rank 0", "a send to rank 1"}));
  });
}

}  // namespace
}  // namespace shardwise::test
