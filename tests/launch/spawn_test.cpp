#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <future>

#include "core/text.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

struct Launch {
  sw_status status;
  int exit_status;
  std::string bytes;
};

Launch launch(int workers, const std::function<int(int, sw_bytes*)>& body,
              const sw_spawn_options& options = SW_SPAWN_OPTIONS_INIT) {
  sw_bytes* bytes = nullptr;
  Launch outcome{};
  outcome.status = sw::spawn(body, workers, &options, &bytes, &outcome.exit_status);
  outcome.bytes = sw::view(sw::Bytes(bytes).get());
  return outcome;
}

// In a process that adopts orphans, of which there must be none at the end.
void isolated(const std::function<void()>& body) {
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    body();
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a process is left";
  });
}

int sum_of(sw_comm* comm, int value) {
  sw::check(sw_all_reduce(&value, &value, 1, SW_I32, SW_OP_SUM, comm, nullptr));
  return value;
}

std::string pattern(size_t size) {
  std::string bytes(size, '\0');
  for (size_t i = 0; i < size; i += 97) bytes[i] = static_cast<char>(i / 97);
  return bytes;
}

[[noreturn]] void sleep_for_good() {
  while (true) pause();
}

bool exists(pid_t process) { return kill(process, 0) == 0; }

TEST(Spawn, GivesTheParentAResultOrAMessageOfAnySize) {
  isolated([] {
    for (const size_t size : {0, 70'000, 100 << 20}) {
      const Launch outcome = launch(2, [&](int rank, sw_bytes* result) {
        sw::append(result, rank == 0 ? pattern(size) : "not this");
        return 0;
      });
      EXPECT_EQ(outcome.status, SW_OK);
      EXPECT_EQ(outcome.exit_status, 0);
      EXPECT_TRUE(outcome.bytes == pattern(size));
    }
    const std::string message = "it broke " + pattern(1 << 20);
    const Launch outcome = launch(2, [&](int rank, sw_bytes* result) {
      sw::append(result, message);
      return rank * 256;
    });
    EXPECT_TRUE(fails(outcome.status, SW_ERROR_WORKER, {"rank 1 exited with status 1: it broke"}));
    EXPECT_TRUE(outcome.bytes == message);
  });
}

TEST(Spawn, KeepsWorkersUntilAllAreDoneAndRank0UntilTheOthersHaveLeft) {
  isolated([] {
    const auto pids = make_visible_to_ranks<std::array<std::atomic<pid_t>, 3>>();
    const auto first_outlived = make_visible_to_ranks<std::atomic<bool>>();
    const Launch outcome = launch(3, [&](int rank, sw_bytes* /*result*/) {
      (*pids)[rank] = getpid();
      sw::check(sw_barrier(sw::make_comm().get(), nullptr));
      if (rank < 2) return 0;
      usleep(200'000);
      return exists((*pids)[0]) && exists((*pids)[1]) ? 0 : 1;
    });
    EXPECT_EQ(outcome.status, SW_OK) << sw_last_error();

    // Rank 2 cannot leave while it is stopped, so rank 0 must stay.
    for (std::atomic<pid_t>& pid : *pids) pid = 0;
    EXPECT_EQ(launch(3,
                     [&](int rank, sw_bytes* /*result*/) {
                       (*pids)[rank] = getpid();
                       if (rank != 0) return 0;
                       while ((*pids)[1] == 0 || (*pids)[2] == 0) usleep(1000);
                       usleep(200'000);
                       kill((*pids)[2], SIGSTOP);
                       std::thread([=] {
                         while (exists((*pids)[1])) usleep(1000);
                         usleep(200'000);
                         *first_outlived = true;
                         kill((*pids)[2], SIGCONT);
                       }).detach();
                       return 0;
                     })
                  .status,
              SW_OK);
    EXPECT_TRUE(*first_outlived);
  });
}

TEST(Spawn, ReportsTheFirstFailureAndNotWhatFollowsFromIt) {
  isolated([] {
    for (const bool is_killed : {true, false}) {
      sw_spawn_options options = SW_SPAWN_OPTIONS_INIT;
      options.grace = 0.2;
      const Launch outcome = launch(
          3,
          [&](int rank, sw_bytes* /*result*/) {
            if (rank == 2) signal(SIGTERM, SIG_IGN);
            sw::Comm comm = sw::make_comm();
            sw::check(sw_barrier(comm.get(), nullptr));
            if (rank == 2) fork(), sleep_for_good();
            if (rank == 0) return sw::check(sw_barrier(comm.get(), nullptr)), 0;
            if (is_killed) raise(SIGKILL);
            comm.reset();
            usleep(500'000);  // Rank 0 fails first.
            return 7;
          },
          options);
      EXPECT_TRUE(
          fails(outcome.status, SW_ERROR_WORKER,
                {is_killed ? "rank 1 was killed by signal 9" : "rank 1 exited with status 7"}));
      EXPECT_EQ(outcome.exit_status, is_killed ? 137 : 7);
    }
  });
}

TEST(Spawn, ReportsAWorkerThatMissesOneWhichHasReturnedWithItsCommunicatorAlive) {
  isolated([] {
    const Launch outcome = launch(2, [](int rank, sw_bytes* /*result*/) {
      sw_comm* comm = sw::make_comm().release();
      return rank == 0 ? 0 : sum_of(comm, 0);
    });
    EXPECT_TRUE(fails(outcome.status, SW_ERROR_WORKER, {"rank 1 exited", "rank 0 destroyed"}));
  });
}

TEST(Spawn, KeepsItsFilesFromAProgramThatHasClosedItsStandardStreams) {
  isolated([] {
    const Descriptor output(dup(STDOUT_FILENO));
    ::close(STDOUT_FILENO);
    const Launch outcome = launch(2, [](int /*rank*/, sw_bytes* result) {
      const sw::Comm comm = sw::make_comm();
      std::fputs(std::string(100'000, 'x').c_str(), stdout);
      return sw::append(result, cat(sum_of(comm.get(), 1))), 0;
    });
    dup2(output.get(), STDOUT_FILENO);
    EXPECT_EQ(outcome.bytes, "2");
  });
}

TEST(Spawn, PassesSignalsOnAndLeavesNoProcessWhenTheParentDies) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    isolated([&] {
      const auto started = make_visible_to_ranks<std::atomic<int>>();
      const auto told = make_visible_to_ranks<std::atomic<int>>();
      const pid_t parent = fork();
      if (parent == 0) {
        std::signal(SIGINT, SIG_DFL);
        launch(3,
               [&](int /*rank*/, sw_bytes* /*result*/) {
                 if (fork() == 0) setsid(), ++*started, sleep_for_good();
                 sigset_t all;
                 sigfillset(&all);
                 sigprocmask(SIG_BLOCK, &all, nullptr);
                 ++*started;
                 if (sigwaitinfo(&all, nullptr) == signal) ++*told;
                 return 0;
               },
               {sizeof(sw_spawn_options), 1, 0, nullptr, 0, 2, 0, 0});
        _exit(0);
      }
      while (*started < 6) usleep(1000);
      kill(parent, signal);
      int status = 0;
      waitpid(parent, &status, 0);
      EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == signal);
      EXPECT_EQ(*told, signal == SIGKILL ? 0 : 3);
      while (wait(nullptr) > 0) {  // A process that lived on would make this a hang.
      }
    });
  }
}

TEST(Spawn, KeepsEightJobsAtOnceApartAndLeavesTheEnvironmentAlone) {
  isolated([] {
    std::signal(SIGCHLD, SIG_IGN);
    std::array<std::future<Launch>, 8> jobs;
    for (int job = 0; job < 8; ++job) {
      jobs[job] = std::async(std::launch::async, [job] {
        return launch(2, [job](int /*rank*/, sw_bytes* result) {
          sw::append(result, cat(sum_of(sw::make_comm().get(), job)));
          return 0;
        });
      });
    }
    for (int job = 0; job < 8; ++job) EXPECT_EQ(jobs[job].get().bytes, cat(2 * job));
    EXPECT_EQ(std::getenv("RANK"), nullptr);
  });
}

TEST(Spawn, LetsWorkersUseAContextWhoseThreadsHaveRunButNoStreamOrCommunicator) {
  run_connected({}, [](const Rank& /*rank*/, sw_comm* comm) {
    sw::Context context = make_context(SW_DEVICE_HOST, 4);
    const sw::HostStream stream = sw::make_host_stream();
    std::vector<float> ones(4 << 20, 1);
    sw::TensorList list =
        sw::make_tensor_list(context.get(), {{ones.data(), ones.size(), SW_F32, 0}});
    const auto norm = [&] {
      double value = 0;
      sw::check(sw_norm(list.get(), 2, &value, nullptr, nullptr));
      return value;
    };
    ASSERT_EQ(norm(), 2048);
    const Launch outcome = launch(2, [&](int /*rank*/, sw_bytes* result) {
      sw::append(result, cat(norm(), " ", +sw_stream_wait(stream.get(), 1), " ",
                             +sw_barrier(comm, nullptr)));
      list.reset();
      context.reset();
      return 0;
    });
    EXPECT_EQ(outcome.bytes, cat("2048 ", +SW_ERROR_ARGUMENT, " ", +SW_ERROR_ORDER));
    EXPECT_EQ(sw_barrier(comm, nullptr), SW_OK);
  });
}

int do_nothing(int /*rank*/, sw_bytes* /*result*/) { return 0; }

using Forking = OnEachDevice;
RUN_ON_EACH_DEVICE(Forking);

TEST_P(Forking, IsRefusedOnceCudaHasBeenInitialized) {
  isolated([] {
    void* driver = on_host() ? dlopen(FAKE_DRIVER, RTLD_NOW) : nullptr;
    const auto open_device = [](int /*rank*/, sw_bytes* /*result*/) {
      return make_context(device()), 0;
    };
    EXPECT_EQ(launch(1, open_device).status, SW_OK);
    on_host() ? reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0)
              : open_device(0, nullptr);
    EXPECT_TRUE(fails(launch(1, do_nothing).status, SW_ERROR_ORDER, {"CUDA", "shardwise run"}));
  });
}

TEST(Spawn, RefusesWhatMakesNoSense) {
  const auto refuses = [](int workers, const sw_spawn_options& options, const char* word) {
    return fails(launch(workers, do_nothing, options).status, SW_ERROR_ARGUMENT, {word});
  };
  constexpr size_t kSize = sizeof(sw_spawn_options);
  EXPECT_TRUE(refuses(0, SW_SPAWN_OPTIONS_INIT, "workers"));
  EXPECT_TRUE(refuses(513, SW_SPAWN_OPTIONS_INIT, "512"));
  EXPECT_TRUE(refuses(1, {kSize, 2, 0, nullptr, 0, 3, 0, 0}, "need a master"));
  EXPECT_TRUE(refuses(1, {kSize, 2, 2, "localhost:1", 0, 3, 0, 0}, "machine 2"));
  EXPECT_TRUE(refuses(1, {kSize, 2, 0, "localhost", 0, 3, 0, 0}, "HOST:PORT"));
  EXPECT_TRUE(refuses(1, {kSize, 1, 0, nullptr, 0, -1, 0, 0}, "grace"));
  EXPECT_TRUE(refuses(1, {kSize, 1, 0, nullptr, 0, 3, -1, 0}, "max_restarts"));
  EXPECT_TRUE(refuses(1, {kSize, 2, 0, "localhost:1", 0, 3, 0, 1}, "needs max_restarts"));
}

TEST(Spawn, ReadsNoFurtherThanTheOptionsOfTheFirstRelease) {
  const sw_spawn_options old{offsetof(sw_spawn_options, max_restarts), 1, 0, nullptr, 0, 3, -1, -1};
  EXPECT_EQ(launch(1, do_nothing, old).status, SW_OK);
}

// Each of the harness's ranks is one machine's caller.
void on_three_machines(const std::function<void(int, const sw_spawn_options&)>& body) {
  const ReservedPort port;
  const std::string master = cat("127.0.0.1:", port.number());
  run_ranks({.size = 3, .machines = {0, 1, 2}}, [&](const Rank& rank) {
    body(rank.rank, {sizeof(sw_spawn_options), 3, rank.rank, master.c_str(), 60, 3, 0, 0});
  });
}

TEST(SpawnOnMachines, NumbersTheRanksAndGivesEachMachineItsFirstResult) {
  const auto first = make_visible_to_ranks<std::atomic<pid_t>>();
  on_three_machines([&](int machine, const sw_spawn_options& options) {
    const Launch outcome = launch(
        std::array{2, 1, 3}[machine],
        [&](int /*local_rank*/, sw_bytes* result) {
          const sw::Comm comm = sw::make_comm();
          const int rank = sw_comm_rank(comm.get());
          if (rank == 0) *first = getpid();
          sw::append(result, cat(rank, " ", sum_of(comm.get(), rank)));
          if (rank == 5) usleep(300'000);
          return exists(*first) ? 0 : 1;
        },
        options);
    EXPECT_EQ(outcome.status, SW_OK) << sw_last_error();
    EXPECT_EQ(outcome.bytes, (std::array{"0 15", "2 15", "3 15"}[machine]));
  });
}

TEST(SpawnOnMachines, StopsEveryMachineForOneFailure) {
  on_three_machines([](int /*machine*/, const sw_spawn_options& options) {
    const Launch outcome = launch(
        2,
        [](int /*local_rank*/, sw_bytes* /*result*/) {
          if (std::getenv("RANK") != std::string("5")) sleep_for_good();
          return 9;
        },
        options);
    EXPECT_TRUE(fails(outcome.status, SW_ERROR_WORKER, {"rank 5 exited with status 9"}));
    EXPECT_EQ(outcome.exit_status, 9);
  });
}

}  // namespace
}  // namespace shardwise::test
