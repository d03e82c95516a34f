// Kills a random rank at a random moment, again and again. `make soak` runs it alone.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "core/environment.hpp"
#include "core/text.hpp"
#include "tests/checkpoint/support.hpp"
#include "tests/support/pretended_machines.hpp"

namespace shardwise::test {
namespace {

constexpr int kMaxSize = 5;

struct Round {
  int size;
  int victim;
  int stage;
  int machines;
  double delay;
};

struct Witness {
  std::atomic<bool> has_joined;
  sw_status status;
  std::array<char, 1024> message;
};

void mask_termination(int how) {
  sigset_t termination;
  sigemptyset(&termination);
  sigaddset(&termination, SIGTERM);
  sigprocmask(how, &termination, nullptr);
}

void die_after(double seconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer{};
  const itimerspec when{{}, {0, 1 + static_cast<long>(seconds * 1e9)}};
  timer_create(CLOCK_MONOTONIC, &event, &timer);
  timer_settime(timer, 0, &when, nullptr);
}

// Until it fails. It keeps making engines and RPC workers, so that kills land in those too.
void work(const Round& round, int rank, Witness& witness) {
  pretended_machine = rank % round.machines;
  const std::string master = cat("127.0.0.1:", std::getenv("MASTER_PORT"));
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.timeout = 2;
  if (round.machines > 1) options.master = master.c_str();
  const sw::Comm comm = sw::make_comm(&options);
  witness.has_joined = true;
  const Rank self{rank, round.size, SW_DEVICE_HOST, false, options};
  while (true) {
    SmallModel model(self, round.stage, {{"a", Values(3000)}, {"b", Values(7)}});
    model.create(comm.get());
    for (int step = 0; step < 3; ++step) {
      model.backward({Values(3000, 1), Values(7, 1)});
      sw::check(sw_engine_step(model, nullptr, model.stream));
    }
    sw::check(sw_engine_wait(model, nullptr));
    sw::check(sw_rpc_shutdown(sw::make_rpc(comm.get(), {}).get(), 0));
  }
}

void play(const Round& round) {
  const auto witnesses = make_visible_to_ranks<std::array<Witness, kMaxSize>>();
  const auto be_rank = [&](int rank, sw_bytes* /*result*/) {
    Witness& witness = (*witnesses)[rank];
    if (fork() == 0) mask_termination(SIG_UNBLOCK), pause(), _exit(0);  // As a data loader would.
    if (rank == round.victim) die_after(round.delay);
    try {
      work(round, rank, witness);
    } catch (const sw::Error& error) {
      witness.status = error.status();
      std::string_view(error.what()).copy(witness.message.data(), witness.message.size() - 1);
    }
    return 1;
  };
  const sw_spawn_options options{sizeof options, 1, 0, nullptr, 0, 1e6, 0, 0};
  EXPECT_TRUE(fails(sw::spawn(be_rank, round.size, &options), SW_ERROR_WORKER,
                    {cat("rank ", round.victim, " was killed by signal 9")}));
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a process is left";
  for (int rank = 0; rank < round.size; ++rank) {
    const Witness& witness = (*witnesses)[rank];
    if (rank == round.victim) continue;
    // A rank that dies before it has joined is one that never came.
    const bool had_joined = (*witnesses)[round.victim].has_joined;
    EXPECT_TRUE(witness.status == SW_ERROR_PEER ||
                (!had_joined && witness.status == SW_ERROR_TIMEOUT))
        << "rank " << rank << ": " << witness.message.data();
  }
}

void soak() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  mask_termination(SIG_BLOCK);  // Survivors must end by their own errors.
  setenv("SHARDWISE_LOG", "off", 1);
  std::mt19937 random(env_integer("SEED", 0, 1 << 30).value_or(1));
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int rounds = env_integer("ROUNDS", 1, 1 << 30).value_or(200);
  for (int i = 0; i < rounds && !testing::Test::HasFailure(); ++i) {
    const int size = 2 + below(kMaxSize - 1);
    const Round round{size, below(size), below(4), 1 + i % 4 / 3, below(100'000) * 1e-6};
    SCOPED_TRACE(cat("round ", i, ": rank ", round.victim, " of ", size, " on ", round.machines,
                     " machines dies after ", round.delay, " s"));
    alarm(120);  // A hang ends here.
    play(round);
  }
}

TEST(Soak, LeavesNoHangOrphanOrFile) {
  const auto in_empty_folders = [](const std::vector<fs::path>& folders) {
    fs::current_path(folders[0]);
    setenv("TMPDIR", folders[0].c_str(), 1);
    soak();
    for (const fs::path& folder : folders) EXPECT_TRUE(fs::is_empty(folder)) << folder;
  };
  if (with_private_folders("size=64m", [&] { in_empty_folders({"/tmp", "/dev/shm"}); })) return;
  const Scratch folder;
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) { in_empty_folders({folder}); });
}

}  // namespace
}  // namespace shardwise::test
