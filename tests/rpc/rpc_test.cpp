#include <netinet/in.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <map>
#include <set>

#include "core/text.hpp"
#include "tests/support/ranks.hpp"

extern char** environ;  // NOLINT(readability-redundant-declaration)

namespace shardwise::test {
namespace {

// It throws to fail.
using Function = std::function<std::string(const sw_rpc_request&, std::string data)>;

class Peer {
 public:
  Peer(sw_comm* comm, std::map<std::string, Function> functions, int threads = 8,
       const char* name = nullptr)
      : functions_(std::move(functions)) {
    functions_["echo"] = [](const sw_rpc_request&, std::string data) { return data; };
    std::vector<sw_rpc_function> table;
    table.reserve(functions_.size());
    for (auto& [key, function] : functions_) table.push_back({key.c_str(), serve, &function});
    const sw_rpc_options options{sizeof options, name, threads, 120, 0};
    rpc_ = sw::make_rpc(comm, table, &options);
  }
  operator sw_rpc*() const { return rpc_.get(); }  // NOLINT(google-explicit-constructor)
  void shut_down() const { sw::check(sw_rpc_shutdown(*this, 0)); }

 private:
  static int serve(void* context, const sw_rpc_request* request, sw_bytes* reply) {
    try {
      const std::string data(static_cast<const char*>(request->data), request->bytes);
      return sw::append(reply, (*static_cast<Function*>(context))(*request, data)), 0;
    } catch (const std::exception& error) {
      return sw::append(reply, error.what()), 1;
    }
  }

  std::map<std::string, Function> functions_;
  sw::Rpc rpc_;
};

std::string call(sw_rpc* rpc, const char* worker, const char* function,
                 const std::string& data = {}) {
  return std::string(sw::view(
      sw::make<sw::Bytes>(sw_rpc_call, rpc, worker, function, data.data(), data.size(), 0).get()));
}

sw::RpcFuture start(sw_rpc* rpc, const char* worker, const char* function,
                    const std::string& data = {}) {
  return sw::make<sw::RpcFuture>(sw_rpc_start, rpc, worker, function, data.data(), data.size(), 0);
}

std::string finish(const sw::RpcFuture& future) {
  return std::string(sw::view(sw::make<sw::Bytes>(sw_rpc_wait, future.get(), INFINITY).get()));
}

sw_status try_call(sw_rpc* rpc, const char* worker, const char* function, double timeout = 0) {
  return sw_rpc_call(rpc, worker, function, nullptr, 0, timeout, nullptr);
}

// Returns "1" once `flag` is set.
Function waiting_for(std::atomic<bool>& flag) {
  return [&flag](const sw_rpc_request&, const std::string&) {
    while (!flag) usleep(1000);
    return "1";
  };
}

// Calls its caller back with one less, down to 0.
std::string bounce(const sw_rpc_request& request, const std::string& depth) {
  if (depth == "0") return "";
  return call(request.rpc, request.caller, "bounce", cat(std::stoi(depth) - 1)) + "+";
}

using Calls = OnEachDevice;
RUN_ON_EACH_DEVICE(Calls);

TEST_P(Calls, CarryAnyBytesBetweenAnyWorkersAndOutliveTheCommunicator) {
  run_ranks({device(), 3}, [](const Rank& rank) {
    const Function who = [](const sw_rpc_request& request, const std::string&) {
      return request.caller;
    };
    const Peer peer(rank.connect().get(), {{"who é", who}}, 8,
                    rank.pick<const char*>({"main é", nullptr, nullptr}));
    EXPECT_STREQ(sw_rpc_worker_name(peer, 2), "worker2");
    EXPECT_EQ(sw_rpc_worker_name(peer, 3), nullptr);
    for (const char* worker : {"main é", "worker1", "worker2"}) {
      EXPECT_EQ(call(peer, worker, "who é"), rank.pick({"main é", "worker1", "worker2"}));
      for (const size_t size : {0, 1, 20 << 20}) {
        const std::string data = std::string(size, '\0') + (size > 0 ? cat(rank.rank) : "");
        EXPECT_TRUE(call(peer, worker, "echo", data) == data);
      }
    }
    peer.shut_down();
  });
}

TEST(Rpc, NestsCallsWithFewerThreadsThanCalls) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const Peer peer(comm, {{"bounce", bounce}}, 2);
    for (const size_t count : {8, 1000}) {
      std::vector<sw::RpcFuture> futures(rank.rank == 0 ? count : 0);
      for (sw::RpcFuture& future : futures) future = start(peer, "worker1", "bounce", "2");
      for (const sw::RpcFuture& future : futures) EXPECT_EQ(finish(future), "++");
    }
    peer.shut_down();
  });
}

TEST(Rpc, NamesTheLimitOfNestingAndGoesOn) {
  run_connected({.size = 1}, [](const Rank& /*rank*/, sw_comm* comm) {
    const Peer peer(comm, {{"bounce", bounce}}, 1);
    sw_bytes* message = nullptr;
    EXPECT_EQ(sw_rpc_call(peer, "worker0", "bounce", "999", 3, 0, &message), SW_ERROR_WORKER);
    EXPECT_EQ(sw::view(sw::Bytes(message).get()).substr(0, 26), "\"bounce\" on worker0 failed");
    EXPECT_NE(std::string(sw_last_error()).find("limit of 256"), std::string::npos)
        << sw_last_error();
    EXPECT_EQ(call(peer, "worker0", "bounce", "256"), std::string(256, '+'));
  });
}

TEST(Rpc, RunsAsManyHandlersAtOnceAsItHasThreads) {
  run_connected({.size = 1}, [](const Rank& /*rank*/, sw_comm* comm) {
    std::atomic<int> running = 0;
    std::atomic<int> most = 0;
    const Function count = [&](const sw_rpc_request& request, const std::string&) {
      call(request.rpc, "worker0", "echo");
      const int now = ++running;
      if (now > most) most = now;
      usleep(2000);
      return --running, "";
    };
    const Peer peer(comm, {{"count", count}}, 3);
    while (most < 3) {
      std::array<sw::RpcFuture, 50> futures;
      for (sw::RpcFuture& future : futures) future = start(peer, "worker0", "count");
      for (const sw::RpcFuture& future : futures) finish(future);
    }
    EXPECT_EQ(most, 3);
  });
}

TEST(Rpc, DropsALateReplyAndCanBePolled) {
  const auto may_return = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    const Peer peer(comm, {{"slow", waiting_for(*may_return)}}, 1);
    if (rank.rank == 0) {
      EXPECT_TRUE(fails(try_call(peer, "worker1", "slow", 0.1), SW_ERROR_TIMEOUT,
                        {"\"slow\" on worker1", "0.1 s"}));
      const sw::RpcFuture next = start(peer, "worker1", "echo", "2");
      EXPECT_EQ(sw_rpc_wait(next.get(), 0, nullptr), SW_PENDING);
      EXPECT_EQ(sw_rpc_wait(next.get(), 0.01, nullptr), SW_PENDING);
      *may_return = true;
      EXPECT_EQ(finish(next), "2");
      EXPECT_TRUE(fails(sw_rpc_wait(next.get(), 0, nullptr), SW_ERROR_ORDER, {"already"}));
    }
    peer.shut_down();
  });
  EXPECT_EQ(sw_rpc_options(SW_RPC_OPTIONS_INIT).timeout, 60);
}

TEST(Rpc, NamesACalleeThatIsKilledThoughItsChildLivesOn) {
  const auto is_over = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({.size = 3, .victim = 1}, [&](const Rank& rank, sw_comm* comm) {
    const Function die = [&](const sw_rpc_request& request, const std::string& data) {
      if (fork() == 0) alarm(600), waiting_for (*is_over)(request, data), _exit(0);
      return cat(raise(SIGKILL));
    };
    const Peer peer(comm, {{"die", die}});
    sw::check(sw_barrier(comm, nullptr));
    if (rank.rank == 0) {
      EXPECT_TRUE(
          fails(try_call(peer, "worker1", "die", INFINITY), SW_ERROR_PEER, {"worker1", "died"}));
      EXPECT_TRUE(fails(try_call(peer, "worker1", "echo", INFINITY), SW_ERROR_PEER, {"worker1"}));
      EXPECT_EQ(call(peer, "worker2", "echo", "alive"), "alive");
      *is_over = true;
    }
    const std::array survivors = {"worker0", "worker2"};
    while (rank.rank == 1) pause();
    sw::check(sw_rpc_barrier(peer, nullptr, survivors.data(), 2, 0));
    EXPECT_TRUE(fails(sw_rpc_shutdown(peer, INFINITY), SW_ERROR_PEER, {"worker1 died"}));
  });
}

TEST(Rpc, KeepsServingInAShutdownAfterAnotherWorkerIsLost) {
  run_connected({.size = 3}, [](const Rank& rank, sw_comm* comm) {
    const Peer peer(comm, {});
    if (rank.rank == 2) return;
    if (rank.rank == 0) {
      while (try_call(peer, "worker2", "echo") == SW_OK) usleep(1000);
      usleep(300'000);
      EXPECT_EQ(call(peer, "worker1", "echo", "still"), "still");
    }
    EXPECT_TRUE(
        fails(sw_rpc_shutdown(peer, INFINITY), SW_ERROR_PEER, {"worker2", "ended without it"}));
  });
}

TEST(Rpc, PassesABarrierThatIsTheFirstAndLastThingThatWorkersDo) {
  run_connected({.size = 6}, [](const Rank& /*rank*/, sw_comm* comm) {
    for (int again = 0; again < 150; ++again)
      sw::check(sw_rpc_barrier(Peer(comm, {}), "b", nullptr, 0, 0));
  });
}

TEST(Rpc, GivesTheCallerTheReasonAndKeepsServing) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const std::string reason = "no " + std::string(1 << 20, 'x');
    const Function refuse = [&](const sw_rpc_request&, const std::string&) -> std::string {
      throw std::runtime_error(reason);
    };
    const Function quit = [](const sw_rpc_request& request, const std::string&) {
      return cat(+sw::check(sw_rpc_shutdown(request.rpc, 0)));
    };
    const Peer peer(comm, {{"refuse", refuse}, {"quit", quit}});
    const char* other = rank.pick({"worker1", "worker0"});
    EXPECT_TRUE(
        fails(try_call(peer, "nobody", "echo"), SW_ERROR_ARGUMENT, {"no worker \"nobody\""}));
    EXPECT_TRUE(fails(try_call(peer, other, "typo"), SW_ERROR_ARGUMENT, {"\"typo\"", other}));
    EXPECT_TRUE(fails(try_call(peer, other, "quit"), SW_ERROR_WORKER, {"a handler cannot"}));
    EXPECT_TRUE(fails(try_call(peer, other, "echo", NAN), SW_ERROR_ARGUMENT, {"timeout"}));
    EXPECT_TRUE(fails(sw_rpc_call(peer, other, "echo", "", (1 << 30) + 1, 0, nullptr),
                      SW_ERROR_ARGUMENT, {"limit"}));
    sw_bytes* message = nullptr;
    EXPECT_TRUE(fails(sw_rpc_call(peer, other, "refuse", nullptr, 0, 0, &message), SW_ERROR_WORKER,
                      {other, "failed: no x"}));
    EXPECT_TRUE(sw::view(sw::Bytes(message).get()) == reason);
    EXPECT_EQ(call(peer, other, "echo", "still"), "still");
    peer.shut_down();
  });
}

TEST(Rpc, TellsEveryRankWhyItCannotStart) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    sw_rpc* rpc = nullptr;
    const sw_rpc_options twins{sizeof twins, "twin", 1, 1, 0};
    EXPECT_TRUE(fails(sw_rpc_create(comm, nullptr, 0, 0, &twins, &rpc), SW_ERROR_ARGUMENT,
                      {"both named \"twin\""}));
    const sw_rpc_function broken{"f", nullptr, nullptr};
    EXPECT_TRUE(fails(sw_rpc_create(comm, &broken, rank.rank, sizeof broken, nullptr, &rpc),
                      SW_ERROR_ARGUMENT, {"on rank 1", "handler is NULL"}));
  });
}

TEST(Rpc, TakesZerosAsItsDefaults) {
  run_connected({.size = 1}, [](const Rank& /*rank*/, sw_comm* comm) {
    const sw_rpc_options zeros{sizeof zeros, nullptr, 0, 0, 0};
    const sw_rpc_function f{"f", [](void*, const sw_rpc_request*, sw_bytes*) { return 0; },
                            nullptr};
    const auto rpc = sw::make<sw::Rpc>(sw_rpc_create, comm, &f, 1, sizeof f, &zeros);
    EXPECT_EQ(try_call(rpc.get(), "worker0", "f"), SW_OK);
  });
}

TEST(Rpc, WorksDuringACollectiveAndAgainAfterAShutdownWithTheEnvironmentUntouched) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const auto environment = [] {
      std::set<std::string> all;
      for (char** entry = environ; *entry != nullptr; ++entry) all.insert(*entry);
      return all;
    };
    const std::set<std::string> before = environment();
    for (int again = 0; again < 20; ++again) {
      const Peer peer(comm, {});
      EXPECT_TRUE(rank.rank == 1 || call(peer, "worker1", "echo", "hi") == "hi");
      sw::check(sw_barrier(comm, nullptr));
      peer.shut_down();
      EXPECT_TRUE(fails(try_call(peer, "worker1", "echo"), SW_ERROR_ORDER, {"shut down"}));
    }
    EXPECT_EQ(environment(), before);
  });
}

TEST(Rpc, ShutsDownOnlyAfterAChainOfCallsThatNobodyWaitsFor) {
  const auto hops = make_visible_to_ranks<std::atomic<int>>();
  run_connected({.size = 3}, [&](const Rank& rank, sw_comm* comm) {
    const Function hop = [&](const sw_rpc_request& request, const std::string&) {
      usleep(5000);
      if (++*hops < 30) start(request.rpc, cat("worker", (rank.rank + 1) % 3).c_str(), "hop");
      return "";
    };
    const Peer peer(comm, {{"hop", hop}});
    if (rank.rank == 0) start(peer, "worker1", "hop");
    peer.shut_down();
    EXPECT_EQ(*hops, 30);
  });
}

TEST(Rpc, HoldsOnlyTheChosenWorkersAtABarrier) {
  const auto arrivals = make_visible_to_ranks<std::atomic<int>>();
  run_staggered({.size = 3}, [&](const Rank& rank, sw_comm* comm) {
    const Peer peer(comm, {});
    const std::array chosen = {rank.pick({"worker0", "worker0", "worker2"}),
                               rank.pick({"worker2", "worker2", "worker0"})};
    const auto barrier = [&](const char* name) {
      return sw_rpc_barrier(peer, name, chosen.data(), 2, 0);
    };
    for (int round = 0; rank.rank != 1 && round < 20; ++round) {
      rank.pause();
      const int both = (*arrivals)++ / 2 * 2 + 2;
      sw::check(barrier("round"));
      ASSERT_GE(*arrivals, both);
    }
    EXPECT_TRUE(rank.rank == 1 ? fails(barrier("x"), SW_ERROR_ARGUMENT, {"not among"})
                               : fails(barrier(rank.pick({"a", "", "b"})), SW_ERROR_MISMATCH,
                                       {"worker0 is at barrier \"a\"", "worker2 is at \"b\""}));
    peer.shut_down();
  });
}

TEST(Rpc, NamesWhoIsMissingFromABarrierOrAShutdownAndCanGoOnWaiting) {
  run_connected({}, [](const Rank& rank, sw_comm* comm) {
    const Peer peer(comm, {});
    EXPECT_TRUE(rank.rank == 1 ||
                fails(sw_rpc_barrier(peer, "b", nullptr, 0, 0.1), SW_ERROR_TIMEOUT,
                      {"worker1 did not come to barrier \"b\""}));
    EXPECT_TRUE(rank.rank == 1 ||
                fails(sw_rpc_barrier(peer, "c", nullptr, 0, 0), SW_ERROR_ORDER, {"still open"}));
    EXPECT_TRUE(rank.rank == 1 || fails(sw_rpc_shutdown(peer, 0.1), SW_ERROR_TIMEOUT,
                                        {"worker1 did not come to the shutdown"}));
    sw::check(sw_barrier(comm, nullptr));
    sw::check(sw_rpc_barrier(peer, "b", nullptr, 0, 0));
    peer.shut_down();
  });
}

TEST(Rpc, ListensOnTheMasterPortIfOneIsSet) {
  const ReservedPort port;
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    setenv("RPC_MASTER_PORT", cat(port.number()).c_str(), 1);
    const Peer peer(comm, {});
    const in_addr_t host = test_machines() > 0 ? 0x0A09000A : INADDR_LOOPBACK;
    const sockaddr_in address{AF_INET, htons(port.number()), {htonl(host)}, {}};
    const Descriptor caller(socket(AF_INET, SOCK_STREAM, 0));
    EXPECT_EQ(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
              0);
    EXPECT_EQ(call(peer, rank.pick({"worker1", "worker0"}), "echo", "hi"), "hi");
    sw_rpc* second = nullptr;
    EXPECT_TRUE(fails(sw_rpc_create(comm, nullptr, 0, 0, nullptr, &second), SW_ERROR_UNAVAILABLE,
                      {"cannot listen", cat(port.number())}));
    peer.shut_down();
  });
}

TEST(Rpc, TakesThePortOfItsOptionsBeforeTheMasterPort) {
  const ReservedPort port;
  run_connected({.size = 1}, [&](const Rank& /*rank*/, sw_comm* comm) {
    std::vector<sw::Rpc> workers;
    const auto create = [&](int64_t number) {
      const sw_rpc_options options{sizeof options, nullptr, 0, 0, number};
      sw_rpc* rpc = nullptr;
      const sw_status status = sw_rpc_create(comm, nullptr, 0, 0, &options, &rpc);
      workers.emplace_back(rpc);
      return status;
    };
    EXPECT_EQ(create(port.number()), SW_OK);
    setenv("RPC_MASTER_PORT", cat(port.number()).c_str(), 1);
    EXPECT_TRUE(fails(create(0), SW_ERROR_UNAVAILABLE, {"cannot listen", cat(port.number())}));
    EXPECT_EQ(create(-1), SW_OK);
    EXPECT_TRUE(fails(create(65536), SW_ERROR_ARGUMENT, {"port must be", "65536"}));
  });
}

}  // namespace
}  // namespace shardwise::test
