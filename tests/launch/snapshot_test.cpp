// Snapshots through the C API, on each device. tests/python/test_restarts.py has the launcher's
// side.
#include <csignal>

#include "core/environment.hpp"
#include "core/host/cores.hpp"
#include "launch/snapshot_client.hpp"
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

using Snapshots = OnEachDevice;
RUN_ON_EACH_DEVICE(Snapshots);

// Runs `body` under a launcher that may restart it, and returns how the job has ended.
sw_status restarting(int ranks, int restarts,
                     const std::function<void(const Rank&, sw_comm*, int)>& body) {
  sw_spawn_options options = SW_SPAWN_OPTIONS_INIT;
  options.max_restarts = restarts;
  const auto be_rank = [&](int local_rank, sw_bytes* /*result*/) {
    sw_comm_options joining = SW_COMM_OPTIONS_INIT;
    joining.device = Snapshots::GetParam();
    const Rank rank{local_rank, ranks, joining.device, false, joining};
    body(rank, rank.connect().get(), env_integer("TORCHELASTIC_RESTART_COUNT", 0, 100).value());
    return testing::Test::HasFailure() ? 1 : 0;
  };
  return sw::spawn(be_rank, ranks, &options);
}

sw::Checkpoint resume(const SmallModel& model, const fs::path& folder) {
  sw_checkpoint* resumed = nullptr;
  sw::check(sw_resume(model, folder.c_str(), nullptr, &resumed, model.stream));
  return sw::Checkpoint(resumed);
}

void snapshot(const SmallModel& model, const fs::path& folder) {
  int is_held = 0;
  sw::check(sw_snapshot(model, folder.c_str(), nullptr, &is_held, model.stream));
  EXPECT_EQ(is_held, 1);
}

// With a gradient of 1 and a momentum of 1/2, the velocities are 1, 1.5, 1.75 and 1.875.
TEST_P(Snapshots, CarryWeightsAndStateThroughKillsAndStagesIntoTheFolder) {
  const Values weights = {0, -1, -2.5, -4.25, -6.125};
  const Scratch folder;
  const auto train = [&](const Rank& rank, sw_comm* comm, int steps) {
    sw_optimizer optimizer = sgd(1);
    optimizer.momentum = 0.5;
    SmallModel model(rank, steps % 4, {{"w", Values(1000)}, {"b", Values(3)}}, {optimizer});
    model.options.shard_ranks = steps == 2 ? 2 : 0;
    model.create(comm);
    EXPECT_EQ(resume(model, folder) != nullptr, steps > 0);
    EXPECT_EQ(model.weights(0), Values(1000, weights[steps]));
    model.backward({Values(1000, 1), Values(3, 1)});
    model.step();
    snapshot(model, folder);
    EXPECT_EQ(model.weights(1), Values(3, weights[steps + 1]));
  };
  const sw_status status = restarting(4, 2, [&](const Rank& rank, sw_comm* comm, int attempt) {
    train(rank, comm, attempt);
    sw::check(sw_barrier(comm, nullptr));
    sw::check(sw_comm_wait(comm));
    if (rank.rank == attempt && !HasFailure()) raise(SIGKILL);
    if (!HasFailure()) pause();
  });
  EXPECT_TRUE(fails(status, SW_ERROR_WORKER, {"rank 2 was killed", "No restart is left"}));
  EXPECT_EQ(verify(folder / "snapshot"), SW_OK);
  EXPECT_EQ(restarting(3, 0, [&](const Rank& rank, sw_comm* comm, int) { train(rank, comm, 3); }),
            SW_OK);
}

TEST_P(Snapshots, KeepTheLineOfRotationAndRefuseAHandleThatTheyHaveOutlived) {
  const Scratch folder;
  const auto body = [&](const Rank& rank, sw_comm* comm, int attempt) {
    SmallModel model(rank, 2, {{"w", Values(100, 7)}});
    model.create(comm);
    const sw::Checkpoint resumed = resume(model, folder);
    sw::check(save(model, folder / cat("step-", attempt), keeping(1)));
    snapshot(model, folder);
    if (attempt == 0) raise(SIGKILL);
    std::vector<float> values(100);
    EXPECT_EQ(sw_checkpoint_read(resumed.get(), "w", values.data(), 400), SW_OK);
    EXPECT_EQ(values, std::vector<float>(100, 7));
    snapshot(model, folder);
    EXPECT_TRUE(fails(sw_checkpoint_read(resumed.get(), "w", values.data(), 400), SW_ERROR_FILE,
                      {"later snapshots have replaced"}));
    const sw_save_options rotating = keeping(1);
    EXPECT_TRUE(fails(sw_snapshot(model, folder.c_str(), &rotating, nullptr, model.stream),
                      SW_ERROR_ARGUMENT, {"keep_last"}));
  };
  EXPECT_EQ(restarting(1, 1, body), SW_OK) << sw_last_error();
  EXPECT_EQ(files_in(folder), std::vector{folder / "step-1"});
}

TEST(AvailableMemory, IsTheLeastThatTheMachineAndEachCgroupHaveLeft) {
  const Scratch root;
  const fs::path top = root / "sys/fs/cgroup";
  for (const fs::path& each : {root / "proc/self", top / "job/step", top / "memory/old"}) {
    fs::create_directories(each);
  }
  put(root / "proc/meminfo", "MemFree: 1 kB\nMemAvailable: 100 kB\n");
  EXPECT_EQ(available_memory(root), 102'400);
  put(root / "proc/self/cgroup", "0::/job/step\n4:memory:/old\n");
  put(top / "job/step/memory.max", "max\n");
  put(top / "job/memory.max", "9000\n");
  put(top / "job/memory.current", "8000\n");
  put(top / "job/memory.stat", "anon 5\ninactive_file 300\nactive_file 200\n");
  EXPECT_EQ(available_memory(root), 1500);
  put(top / "memory/old/memory.limit_in_bytes", "1000\n");
  put(top / "memory/old/memory.usage_in_bytes", "990\n");
  put(top / "memory/old/memory.stat", "inactive_file 1\ntotal_inactive_file 30\n");
  EXPECT_EQ(available_memory(root), 40);
}

// The size is past any machine's memory, and nothing is allocated to find that out.
TEST(SnapshotStore, RefusesAPartForWhichThereIsNoMemory) {
  const auto body = [](int /*rank*/, sw_bytes* /*result*/) {
    shardwise::launch::SnapshotClient stores(
        shardwise::launch::StoreDirectory::of_process().value(), 60, [] {});
    stores.reserve(0, {.name = {1, 1, 0}, .ranks = 1, .bytes = size_t{1} << 50}, "", {});
    return 0;
  };
  EXPECT_TRUE(
      fails(sw::spawn(body, 1), SW_ERROR_WORKER,
            {"needs 1073741824 MiB on machine 0", "host memory are free", "shardwise plan"}));
}

}  // namespace
}  // namespace shardwise::test
