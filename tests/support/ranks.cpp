#include "tests/support/ranks.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "comm/shm/group.hpp"

namespace shardwise::test {
namespace {

// A rank that is still running then has hung.
constexpr unsigned kHangSeconds = 300;

[[noreturn]] void be_rank(const Rank& rank, const std::function<void(const Rank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kHangSeconds);
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int inherited = result.total_part_count();
  if (rank.is_held_back) {
    // Long enough for the others to fall asleep, so that waking them is tested too.
    shm::after_meeting = [] { std::this_thread::sleep_for(std::chrono::microseconds(400)); };
  }
  SCOPED_TRACE(cat("rank ", rank.rank, " of ", rank.size, rank.is_held_back ? ", held back" : ""));
  try {
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  std::fflush(nullptr);
  _exit(result.total_part_count() > inherited ? 1 : 0);
}

}  // namespace

sw::Comm Rank::connect() const {
  sw::Comm comm = sw::make_comm(&options);
  if (device == SW_DEVICE_CUDA) use_gpu(sw_comm_device_index(comm.get()));
  return comm;
}

void Rank::pause() const {
  if (is_held_back) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void run_ranks(const Job& job, const std::function<void(const Rank&)>& body) {
  const std::string name = cat("test ", getpid());
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < job.size; ++rank) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    be_rank({rank,
             job.size,
             job.device,
             rank == job.held_back,
             {sizeof(sw_comm_options), job.device, -1, rank, job.size, name.c_str(), job.timeout}},
            body);
  }
  for (int rank = 0; rank < job.size; ++rank) {
    if (rank == job.victim) continue;
    int status = 0;
    waitpid(children[rank], &status, 0);
    EXPECT_EQ(status, 0) << "rank " << rank << " of " << job.size << " failed";
  }
  if (job.victim == kNobody) return;
  kill(children[job.victim], SIGKILL);
  waitpid(children[job.victim], nullptr, 0);
}

void run_connected(const Job& job, const std::function<void(const Rank&, sw_comm*)>& body) {
  run_ranks(job, [&](const Rank& rank) { body(rank, rank.connect().get()); });
}

void run_staggered(Job job, const std::function<void(const Rank&, sw_comm*)>& body) {
  const int last = job.size > 1 ? job.size - 1 : kNobody;
  for (job.held_back = kNobody; job.held_back <= last; ++job.held_back) {
    if (!testing::Test::HasFailure()) run_connected(job, body);
  }
}

}  // namespace shardwise::test
