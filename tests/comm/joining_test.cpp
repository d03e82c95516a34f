// How a job forms, from options or from the environment.
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "bootstrap/launch_env.hpp"
#include "core/hash.hpp"
#include "core/host/cores.hpp"
#include "core/text.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

using Environment = std::map<std::string, std::string>;

void set(const Environment& environment) {
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
}

int sum_of(sw_comm* comm, int value) {
  sw::check(sw_all_reduce(&value, &value, 1, SW_I32, SW_OP_SUM, comm, nullptr));
  return value;
}

TEST(Joining, NeedsNothingForOneRank) {
  const sw::Comm comm = sw::make_comm();
  EXPECT_EQ(sw_comm_size(comm.get()), 1);
  EXPECT_EQ(sum_of(comm.get(), 5), 5);
}

TEST(Joining, TakesTorchrunsVariablesAndKeepsJobsApart) {
  const std::array<ReservedPort, 2> ports;
  run_ranks({.size = 4}, [&](const Rank& rank) {
    const int job = rank.rank / 2;
    set({{"RANK", std::to_string(rank.rank % 2)},
         {"WORLD_SIZE", " 2\r\n"},
         {"MASTER_ADDR", "localhost"},
         {"MASTER_PORT", std::to_string(ports[job].number())}});
    for (int again = 0; again < 20; ++again) {
      EXPECT_EQ(sum_of(sw::make_comm().get(), job + 1), 2 * (job + 1));
    }
  });
}

TEST(Joining, RefusesAnEnvironmentThatMakesNoSense) {
  const std::vector<std::pair<Environment, std::string>> cases = {
      {{{"RANK", "1"}}, "WORLD_SIZE is not"},
      {{{"WORLD_SIZE", "2"}}, "RANK is not"},
      {{{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is \"2\""},
      {{{"RANK", "0"}, {"WORLD_SIZE", "two"}}, "WORLD_SIZE is \"two\""},
      {{{"RANK", "0"}, {"WORLD_SIZE", "100000"}}, "limit"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "2"}}, "MASTER_PORT is not set"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}}, "spans machines"},
      {{{"OMPI_COMM_WORLD_SIZE", "2"}}, "OMPI_COMM_WORLD_RANK is not"},
      {{{"PMIX_RANK", "1"}}, "does not know"},
      {{{"PMI_PORT", "m0:1"}, {"PMI_ID", "0"}, {"MPI_LOCALNRANKS", "2"}}, "does not know"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"OMPI_COMM_WORLD_SIZE", "2"}}, "unset RANK"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"PMI_SIZE", "2"}}, "unset RANK"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}}, "unset RANK"},
      {{{"WORLD_SIZE", "8"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_PROCID", "0"}},
       "Start that many"},
      {{{"SLURM_STEP_NUM_TASKS", "2"},
        {"SLURM_STEP_NUM_NODES", "2"},
        {"SLURM_PROCID", "0"},
        {"SLURM_STEP_NODELIST", "localhost,other"},
        {"SLURM_NODEID", "1"}},
       "Export MASTER_ADDR"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"SHARDWISE_TRANSPORT", "mpi"}},
       "not started by mpirun"},
      {{{"SHARDWISE_TIMEOUT", "5s"}}, "SHARDWISE_TIMEOUT"},
      {{{"SHARDWISE_THREADS", "0"}}, "SHARDWISE_THREADS"},
      {{{"SHARDWISE_LOG", "loud"}}, "SHARDWISE_LOG"},
      {{{"SHARDWISE_TRANSPORT", "pigeon"}}, "SHARDWISE_TRANSPORT"}};
  for (const auto& c : cases) {
    run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
      set(c.first);
      sw_comm* comm = nullptr;
      EXPECT_TRUE(fails(sw_comm_create(nullptr, &comm), SW_ERROR_ARGUMENT, {c.second}));
    });
  }
}

TEST(Joining, TakesTheVariablesOfSrun) {
  run_ranks({.size = 4}, [](const Rank& rank) {
    const int step = rank.rank / 2;
    set({{"SLURM_JOB_ID", std::to_string(getppid())},
         {"SLURM_NTASKS", "4"},
         {"SLURM_PROCID", "0"}});
    EXPECT_EQ(sw_comm_size(sw::make_comm().get()), 1) << "a batch script is one process";
    set({{"SLURM_STEP_ID", std::to_string(step)},
         {"SLURM_STEP_NUM_TASKS", "2"},
         {"SLURM_STEP_NUM_NODES", "1"},
         {"WORLD_SIZE", "2"},
         {"SLURM_PROCID", std::to_string(rank.rank % 2)}});
    EXPECT_EQ(sum_of(sw::make_comm().get(), step + 1), 2 * (step + 1));
  });
}

TEST(Joining, KeepsJobsApartWhoseMpirunsHaveOneProcessId) {
  run_ranks({.size = 4}, [](const Rank& rank) {
    const int job = rank.rank / 2;
    set({{"OMPI_COMM_WORLD_RANK", std::to_string(rank.rank % 2)},
         {"OMPI_COMM_WORLD_SIZE", "2"},
         {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
         {"PMIX_NAMESPACE", cat("prterun-host-", getppid(), "@1")},
         {"PMIX_SERVER_URI41", cat("prterun-host-2@0.0;tcp4://127.0.0.1:", 40000 + job)}});
    for (int again = 0; again < 10; ++again) {
      EXPECT_EQ(sum_of(sw::make_comm().get(), job + 1), 2 * (job + 1));
    }
  });
  const auto names = make_visible_to_ranks<std::array<uint64_t, 2>>();
  run_ranks({.size = 2}, [&](const Rank& rank) {
    set({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}});
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0) return;
    // The first process in the namespace stands for MPICH's proxy, and its child for a rank.
    const auto in_child = [](const std::function<void()>& body) {
      const pid_t child = fork();
      if (child > 0) return static_cast<void>(waitpid(child, nullptr, 0));
      body();
      _exit(0);
    };
    in_child([&] {
      in_child([&] { (*names)[rank.rank] = fingerprint(bootstrap::LaunchEnv().job()); });
    });
  });
  if ((*names)[0] == 0) GTEST_SKIP() << "this user may not make PID namespaces";
  EXPECT_NE((*names)[0], (*names)[1]);
}

TEST(Cores, AreThoseOfTheLeastQuotaAboveAProcess) {
  namespace fs = std::filesystem;
  const auto quota_with = [](const Environment& files) {
    const fs::path root = cat(testing::TempDir(), "cgroups ", getpid());
    for (const auto& [name, text] : files) {
      fs::create_directories((root / name).parent_path());
      std::ofstream(root / name) << text;
    }
    const int cores = quota_cores(root);
    fs::remove_all(root);
    return cores;
  };
  EXPECT_EQ(quota_with({{"proc/self/cgroup", "0::/pods/a:b/task\n"},
                        {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                        {"sys/fs/cgroup/pods/a:b/cpu.max", "300000 100000\n"},
                        {"sys/fs/cgroup/pods/a:b/task/cpu.max", "max 100000\n"},
                        {"sys/fs/cgroup/other/cpu.max", "100000 100000\n"}}),
            3);
  for (const std::string group : {"", "/docker/1"}) {
    const std::string folder = "sys/fs/cgroup/cpu,cpuacct" + group;
    EXPECT_EQ(quota_with({{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/1\n"},
                          {folder + "/cpu.cfs_quota_us", "250000\n"},
                          {folder + "/cpu.cfs_period_us", "50000\n"}}),
              5);
  }
  EXPECT_EQ(quota_with({{"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                        {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            kMaxThreads);
}

TEST(Joining, FindsTheFirstMachineOfASlurmList) {
  EXPECT_EQ(bootstrap::first_slurm_host("n1"), "n1");
  EXPECT_EQ(bootstrap::first_slurm_host("a-b,c[1-2]"), "a-b");
  EXPECT_EQ(bootstrap::first_slurm_host("gpu-[007-012,20],cpu1"), "gpu-007");
  EXPECT_EQ(bootstrap::first_slurm_host("r[3,5]n[10-11].ib"), "r3n10.ib");
  EXPECT_ANY_THROW(bootstrap::first_slurm_host("n[1-"));
}

using Launchers = OnEachDevice;
RUN_ON_EACH_DEVICE(Launchers);

TEST_P(Launchers, GiveEachRankTheGpuOfItsLocalRank) {
  using Names = std::array<std::string, 3>;
  for (const Names& names :
       {Names{"RANK", "WORLD_SIZE", "LOCAL_RANK"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
        {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}}) {
    run_ranks({device(), 2}, [&](Rank rank) {
      set({{names[0], std::to_string(rank.rank)},
           {names[1], "2"},
           {names[2], std::to_string(3 - rank.rank)},
           {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
           {"MPI_LOCALNRANKS", "2"}});
      rank.options.rank = rank.options.size = -1;
      const sw::Comm comm = rank.connect();
      EXPECT_EQ(sw_comm_rank(comm.get()), rank.rank);
      EXPECT_EQ(sw_comm_device_index(comm.get()), on_host() ? -1 : 3 - rank.rank);
    });
  }
}

TEST_P(Launchers, AreNotNeededForTheLocalRankOnSeveralMachines) {
  run_ranks({.device = device(), .size = 4, .machines = {7, 7, 8, 8}}, [](Rank rank) {
    unsetenv("LOCAL_RANK");
    // Or both machines would use the same two GPUs of this one.
    set({{"CUDA_VISIBLE_DEVICES", rank.rank < 2 ? "0,1" : "2,3"}});
    EXPECT_EQ(sw_comm_device_index(rank.connect().get()), on_host() ? -1 : rank.rank % 2);
  });
}

TEST(Joining, TakesTheTimeoutFromTheEnvironment) {
  run_ranks({.size = 1}, [](const Rank& rank) {
    set({{"SHARDWISE_TIMEOUT", "0.05"}});
    sw_comm_options options = rank.options;
    options.size = 3;
    options.timeout = 0;
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&options, &comm), SW_ERROR_TIMEOUT,
                      {"ranks 1, 2", "0.05 s", "raise SHARDWISE_TIMEOUT"}));
    options.timeout = 0.1;
    EXPECT_TRUE(
        fails(sw_comm_create(&options, &comm), SW_ERROR_TIMEOUT, {"0.1 s", "was made with"}));
  });
}

TEST(Joining, FailsIfRanksDisagreeOnTheSize) {
  run_ranks({}, [](const Rank& rank) {
    sw_comm_options options = rank.options;
    options.size = rank.pick({2, 3});
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&options, &comm), SW_ERROR_MISMATCH,
                      {"rank 0 expects 2", "rank 1 expects 3"}));
  });
}

TEST(Joining, FailsIfTwoProcessesClaimOneRank) {
  run_ranks({.size = 3}, [](const Rank& rank) {
    sw_comm_options options = rank.options;
    options.rank = std::min(rank.rank, 1);
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&options, &comm), SW_ERROR_MISMATCH, {"they are rank 1"}));
  });
}

}  // namespace
}  // namespace shardwise::test
