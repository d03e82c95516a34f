// How a job forms, from options or from the environment.
#include <map>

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
  const std::string address = "host" + std::to_string(getpid());
  run_ranks({.size = 4}, [&](const Rank& rank) {
    const int job = rank.rank / 2;
    set({{"RANK", std::to_string(rank.rank % 2)},
         {"WORLD_SIZE", " 2\r\n"},
         {"MASTER_ADDR", address},
         {"MASTER_PORT", std::to_string(29500 + job)}});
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
      {{{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}}, "one machine"},
      {{{"OMPI_COMM_WORLD_SIZE", "2"}}, "shardwise run"},
      {{{"SHARDWISE_TIMEOUT", "5s"}}, "SHARDWISE_TIMEOUT"},
      {{{"SHARDWISE_THREADS", "0"}}, "SHARDWISE_THREADS"},
      {{{"SHARDWISE_LOG", "loud"}}, "SHARDWISE_LOG"},
      {{{"SHARDWISE_TRANSPORT", "pigeon"}}, "SHARDWISE_TRANSPORT"}};
  for (const auto& c : cases) {
    run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
      set(c.first);
      sw_comm* comm = nullptr;
      const sw_status expected =
          c.second == "one machine" ? SW_ERROR_UNAVAILABLE : SW_ERROR_ARGUMENT;
      EXPECT_TRUE(fails(sw_comm_create(nullptr, &comm), expected, {c.second}));
    });
  }
}

TEST(Joining, TakesTheTimeoutFromTheEnvironment) {
  run_ranks({.size = 1}, [](const Rank& rank) {
    set({{"SHARDWISE_TIMEOUT", "0.05"}});
    sw_comm_options options = rank.options;
    options.size = 3;
    options.timeout = 0;
    sw_comm* comm = nullptr;
    EXPECT_TRUE(fails(sw_comm_create(&options, &comm), SW_ERROR_TIMEOUT, {"ranks 1, 2", "0.05 s"}));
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
