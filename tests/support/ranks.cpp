#include "tests/support/ranks.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "core/environment.hpp"
#include "core/text.hpp"
#include "tests/support/barrier_hook.hpp"
#include "tests/support/pretended_machines.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): only under ASan.
extern "C" [[gnu::weak]] int __lsan_do_recoverable_leak_check();

namespace shardwise::test {
namespace {

// A rank that is still running then has hung.
constexpr unsigned kHangSeconds = 300;

[[noreturn]] void be_rank(const Job& job, const Rank& rank,
                          const std::function<void(const Rank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int inherited = result.total_part_count();
  if (!job.machines.empty()) {
    pretended_machine = job.machines.at(rank.rank);
  } else if (test_machines() > 0) {
    const Descriptor network(
        open(cat("/run/netns/m", rank.rank % test_machines()).c_str(), O_RDONLY));
    EXPECT_EQ(setns(network.get(), CLONE_NEWNET), 0);
  }
  act(rank, body);
  // It takes a while, and `_exit` would leave it out.
  if (__lsan_do_recoverable_leak_check != nullptr && job.size == 1) {
    EXPECT_EQ(__lsan_do_recoverable_leak_check(), 0);
  }
  std::fflush(nullptr);
  _exit(result.total_part_count() > inherited ? 1 : 0);
}

void fork_ranks(const Job& job, const std::function<void(const Rank&)>& body) {
  const std::string name = cat("test ", getpid());
  const ReservedPort port;
  const std::string master = job.machines.empty() ? "m0:29400" : cat("127.0.0.1:", port.number());
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.device = job.device;
  options.size = job.size;
  options.job = name.c_str();
  options.timeout = job.timeout;
  if (!job.machines.empty() || test_machines() > 0) options.master = master.c_str();

  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < job.size; ++rank) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    options.rank = rank;
    if (const auto gpus = env_integer("TEST_GPUS", 1, 1024); gpus && job.device == SW_DEVICE_CUDA) {
      options.device_index = static_cast<int>(rank % *gpus);
      // NCCL then takes ranks that share a GPU for ranks on different machines.
      if (*gpus < job.size) setenv("NCCL_HOSTID", cat("rank ", rank).c_str(), 1);
    }
    // The machines' GPUs are all those of this one.
    if (options.master != nullptr) setenv("LOCAL_RANK", cat(rank).c_str(), 1);
    be_rank(job, {rank, job.size, job.device, rank == job.held_back, options}, body);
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

void* map_for_children(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

}  // namespace

Harness& harness() {
  static Harness forking{fork_ranks, map_for_children};
  return forking;
}

void act(const Rank& rank, const std::function<void(const Rank&)>& body) {
  alarm(kHangSeconds);
  // Long enough for the others to fall asleep, so that waking them is tested too.
  const auto lag = [] { std::this_thread::sleep_for(std::chrono::microseconds(400)); };
  after_barrier = rank.is_held_back ? +lag : nullptr;
  SCOPED_TRACE(cat("rank ", rank.rank, " of ", rank.size, rank.is_held_back ? ", held back" : ""));
  try {
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  alarm(0);
}

int test_machines() { return env_integer("TEST_MACHINES", 0, 9).value_or(0); }

ReservedPort::ReservedPort() : holder_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int yes = 1;
  EXPECT_EQ(bind(holder_.get(), generic, size), 0);
  getsockname(holder_.get(), generic, &size);
  setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  number_ = ntohs(address.sin_port);
}

bool with_private_folders(const char* size, const std::function<void()>& body) {
  const auto allowed = make_visible_to_ranks<bool>();
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
    *allowed = unshare(CLONE_NEWNS) == 0 &&
               mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
               mount("test", "/dev/shm", "tmpfs", 0, size) == 0 &&
               mount("test", "/tmp", "tmpfs", 0, size) == 0;
    unsetenv("TMPDIR");
    if (*allowed) body();
  });
  return *allowed;
}

sw::Comm Rank::connect() const {
  sw::Comm comm = sw::make_comm(&options);
  if (device == SW_DEVICE_CUDA) use_gpu(sw_comm_device_index(comm.get()));
  return comm;
}

void Rank::pause() const {
  if (is_held_back) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void run_ranks(const Job& job, const std::function<void(const Rank&)>& body) {
  harness().run(job, body);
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
