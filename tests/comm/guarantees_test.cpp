// What every transport promises, with no rank killed, so that it also runs under mpirun.
#include <atomic>
#include <thread>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

sw_status finished(sw_status status, sw_comm* comm) {
  return status != SW_OK ? status : sw_comm_wait(comm);
}

sw_status start_sum(sw_comm* comm, const Array& array, sw_stream stream = nullptr) {
  return sw_all_reduce(array.data(), array.data(), array.count(), SW_F32, SW_OP_SUM, comm, stream);
}

void sleep_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

// The simulator would end a process for the mismatches that these tests make on purpose.
void let_nccl_calls_differ() { setenv("GPUSIM_MISMATCH_HANGS", "1", 1); }

using Guarantees = OnEachDevice;
RUN_ON_EACH_DEVICE(Guarantees);

TEST_P(Guarantees, ShowBothSidesOfAMismatchAndAllowANewCommunicator) {
  run_ranks({device(), 3, kNobody, kNobody, kForever}, [](const Rank& rank) {
    let_nccl_calls_differ();
    sw::Comm comm = rank.connect();
    const Array array(rank.device, SW_F32, Values(rank.pick({4, 4, 3}), 1));
    const std::vector<std::string> sides = {"rank 0 called all_reduce(4 x f32, sum)",
                                            "rank 2 called all_reduce(3 x f32, sum)"};
    EXPECT_TRUE(
        fails(finished(start_sum(comm.get(), array), comm.get()), SW_ERROR_MISMATCH, sides));
    EXPECT_TRUE(fails(sw_barrier(comm.get(), nullptr), SW_ERROR_MISMATCH, sides));
    array.read();  // Its guards are whole.
    comm.reset();

    comm = rank.connect();
    const Array ones(rank.device, SW_F32, {1});
    sw::check(finished(start_sum(comm.get(), ones), comm.get()));
    EXPECT_EQ(ones.scalar(), 3);
  });
}

TEST_P(Guarantees, EndAWaitThatTheProgramInterrupts) {
  const auto has_failed = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({device(), 2, kNobody, kNobody, kForever}, [&](const Rank& rank, sw_comm* comm) {
    if (rank.rank == 0) sw_set_interrupt([](void* /*context*/) { return 1; }, nullptr);
    if (rank.rank == 1) sleep_until([&] { return *has_failed && sw_comm_check(comm) != SW_OK; });
    EXPECT_TRUE(fails(finished(sw_barrier(comm, nullptr), comm), SW_ERROR_PEER,
                      {"rank 0 was interrupted", "barrier"}));
    sw_set_interrupt(nullptr, nullptr);
    *has_failed = true;
  });
}

TEST_P(Guarantees, EndAWaitThatAnotherThreadAbortsAndLeaveOtherCommunicatorsAlone) {
  const auto has_failed = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({device(), 2, kNobody, kNobody, kForever}, [&](const Rank& rank, sw_comm* whole) {
    sw_comm* split = nullptr;
    sw::check(sw_comm_split(whole, 0, 0, &split));
    const sw::Comm comm(split);
    const Array ones(rank.device, SW_F32, {1});
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (rank.rank != 0) return;
      EXPECT_EQ(sw_comm_abort(split), SW_OK);
    });
    if (rank.rank == 1) sleep_until([&] { return *has_failed && sw_comm_check(split) != SW_OK; });
    EXPECT_TRUE(fails(finished(sw_barrier(split, nullptr), split), SW_ERROR_PEER,
                      {"rank 0 aborted the communicator"}));
    *has_failed = true;
    sw::check(finished(start_sum(whole, ones), whole));
    EXPECT_EQ(ones.scalar(), 2);
  });
}

TEST_P(Guarantees, FailALoneRankThatAborts) {
  run_connected({device(), 1}, [](const Rank& /*rank*/, sw_comm* comm) {
    sw::check(sw_comm_abort(comm));
    EXPECT_TRUE(fails(sw_barrier(comm, nullptr), SW_ERROR_PEER, {"rank 0 aborted"}));
  });
}

TEST_P(Guarantees, ShowBothNamesOfABarrier) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    EXPECT_TRUE(fails(finished(sw_barrier_named(rank.pick({"a", "b"}), comm, nullptr), comm),
                      SW_ERROR_MISMATCH, {"barrier \"a\"", "barrier \"b\""}));
  });
}

TEST_P(Guarantees, FailBothEndsOfASendThatDiffersFromItsReceive) {
  run_ranks({device(), 2}, [](const Rank& rank) {
    let_nccl_calls_differ();
    const sw::Comm comm = rank.connect();
    const Array array(rank.device, SW_F32, Values(4));
    const sw_status status = rank.rank == 0
                                 ? sw_send(array.data(), 4, SW_F32, 1, comm.get(), nullptr)
                                 : sw_recv(array.data(), 4, SW_I32, 0, comm.get(), nullptr);
    EXPECT_TRUE(fails(finished(status, comm.get()), SW_ERROR_MISMATCH,
                      {"sent 4 x f32", "expected 4 x i32"}));
  });
}

TEST_P(Guarantees, LaunchNothingThatDiffersIfAskedToCheckFirst) {
  run_ranks({device(), 2}, [](const Rank& rank) {
    setenv("SHARDWISE_CHECK_CALLS", "1", 1);
    const sw::Comm comm = rank.connect();
    const Array array(rank.device, SW_F32, Values(rank.pick({4, 3}), 1));
    EXPECT_TRUE(fails(start_sum(comm.get(), array), SW_ERROR_MISMATCH, {"4 x f32", "3 x f32"}));
    EXPECT_TRUE(same(array.read(), Values(array.count(), 1)));
  });
}

TEST_P(Guarantees, NameTheOneRankThatIsLateAndItsOperation) {
  for (const int late : {3, 1}) {
    const auto failed = make_visible_to_ranks<std::atomic<int>>();
    run_connected({device(), 4, kNobody, kNobody, on_host() ? 3.0 : 8.0}, [&](const Rank& rank,
                                                                              sw_comm* comm) {
      const Array array(rank.device, SW_F32, {1});
      if (rank.rank == late)
        sleep_until([&] { return *failed == 3 && sw_comm_check(comm) != SW_OK; });
      EXPECT_TRUE(
          fails(finished(start_sum(comm, array), comm), SW_ERROR_TIMEOUT,
                {"rank " + std::to_string(late) + " did not arrive", "all_reduce(1 x f32, sum)"}));
      ++*failed;
    });
  }
}

// Neither sw_comm_wait nor any other call of the library is there to notice.
TEST_P(Guarantees, FreeAStreamWhosePeerHasLeft) {
  run_connected({device(), 3, kNobody, kNobody, kForever}, [](const Rank& rank, sw_comm* comm) {
    if (rank.rank == 1) return;
    const TestStream stream(rank.device);
    const Array array(rank.device, SW_F32, {1});
    try {
      sw::check(start_sum(comm, array, stream));
      stream.sync();
    } catch (const sw::Error& error) {
      EXPECT_EQ(error.status(), SW_ERROR_PEER);
    }
    EXPECT_TRUE(fails(sw_comm_check(comm), SW_ERROR_PEER, {"rank 1 destroyed its communicator"}));
  });
}

// All hosts make the call in time, but rank 1's stream is held up by another communicator.
TEST_P(Guarantees, GiveUpAtTheDeadlineOnAStreamThatIsStuck) {
  run_ranks({device(), 2, kNobody, kNobody, kForever}, [](Rank rank) {
    sw::Comm patient = rank.connect();
    rank.options.timeout = rank.device == SW_DEVICE_HOST ? 3 : 8;
    const sw::Comm comm = rank.connect();
    const TestStream stream(rank.device);
    const Array array(rank.device, SW_F32, {1});
    if (rank.rank == 1) sw::check(sw_recv(array.data(), 1, SW_F32, 0, patient.get(), stream));
    sw::check(start_sum(comm.get(), array, stream));
    sleep_until([&] { return sw_comm_check(comm.get()) != SW_OK; });
    EXPECT_TRUE(fails(sw_comm_check(comm.get()), SW_ERROR_TIMEOUT, {"all_reduce(1 x f32, sum)"}));
    patient.reset();
    EXPECT_NE(sw_comm_wait(comm.get()), SW_OK);
  });
}

TEST_P(Guarantees, LogTheLastCallsOfEachRankWithTheError) {
  using Log = std::array<std::array<char, 8192>, 2>;
  const auto logs = make_visible_to_ranks<Log>();
  run_ranks({device(), 2}, [&](const Rank& rank) {
    testing::internal::CaptureStderr();
    sw::Comm comm = rank.connect();
    const Array array(rank.device, SW_F32, Values(7));
    for (int i = 0; i < 20; ++i)
      sw::check(sw_barrier_named(std::to_string(i).c_str(), comm.get(), nullptr));
    sw::check(start_sum(comm.get(), array));
    EXPECT_NE(finished(sw_barrier_named(rank.pick({"x", "y"}), comm.get(), nullptr), comm.get()),
              SW_OK);
    comm.reset();
    testing::internal::GetCapturedStderr().copy((*logs)[rank.rank].data(), 8191);
  });
  const std::string log = std::string((*logs)[0].data()) + (*logs)[1].data();
  for (const char* part : {"differs between ranks",
                           "last calls of rank 0:", "last calls of rank 1:", ", barrier \"19\"\n",
                           ", all_reduce(7 x f32, sum)\n", ", barrier \"y\"\n"}) {
    EXPECT_NE(log.find(part), std::string::npos) << part << " is not in " << log;
  }
  EXPECT_EQ(log.find("barrier \"3\""), std::string::npos);
}

TEST(Progress, IsMadeOnAStreamWhileTheCallerCallsNothing) {
  run_connected({}, [](const Rank& /*rank*/, sw_comm* comm) {
    const sw::HostStream stream = sw::make_host_stream();
    std::vector<float> values(3 << 20, 1);
    std::atomic<bool> done = false;
    sw::check(sw_all_reduce(values.data(), values.data(), values.size(), SW_F32, SW_OP_SUM, comm,
                            stream.get()));
    sw::check(sw_stream_enqueue([](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; },
                                &done, stream.get()));
    sleep_until([&] { return done.load(); });
    EXPECT_EQ(std::count(values.begin(), values.end(), 2), values.size());
  });
}

// One rank's send and receive must not wait for each other, nor a collective for either.
TEST_P(Guarantees, LetEachLegOfASwapMakeProgressAlone) {
  run_staggered({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const Array first(rank.device, SW_F32, {5});
    const Array back(rank.device, SW_F32, {0});
    if (rank.rank == 0)
      sw::check(sw_send_recv(first.data(), 1, 1, back.data(), 1, 1, SW_F32, comm, nullptr));
    if (rank.rank == 1) {
      sw::check(sw_recv(back.data(), 1, SW_F32, 0, comm, nullptr));
      sw::check(sw_send(back.data(), 1, SW_F32, 0, comm, nullptr));
    }
    if (rank.rank == 2)
      sw::check(sw_send_recv(first.data(), 1, 2, back.data(), 1, 2, SW_F32, comm, nullptr));
    sw::check(finished(start_sum(comm, back), comm));
    EXPECT_EQ(back.scalar(), 15);
  });
}

}  // namespace
}  // namespace shardwise::test
