// Saves that are killed or fail, and the system calls that saves and loads make. The linker sends
// the library's calls through the wrappers here.
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "tests/checkpoint/support.hpp"

namespace {

// Is told of each call and its file, and returns whether the call fails.
std::function<bool(const std::string& call, const std::string& file)> watcher;
std::atomic<size_t> bytes_read = 0;

bool is_refused(const char* call, const std::filesystem::path& path) {
  if (!watcher || !watcher(call, path.filename())) return false;
  errno = ENOSPC;
  return true;
}

std::filesystem::path path_of(int fd) {
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {
decltype(write) __real_write;
decltype(pread) __real_pread;
decltype(fsync) __real_fsync;
decltype(rename) __real_rename;

ssize_t __wrap_write(int fd, const void* data, size_t bytes) {
  const bool is_ours = watcher && path_of(fd).filename().native().starts_with("shard");
  return is_ours && is_refused("write", path_of(fd)) ? -1 : __real_write(fd, data, bytes);
}
ssize_t __wrap_pread(int fd, void* data, size_t bytes, off_t offset) {
  bytes_read += bytes;
  return __real_pread(fd, data, bytes, offset);
}
int __wrap_fsync(int fd) { return is_refused("sync", path_of(fd)) ? -1 : __real_fsync(fd); }
int __wrap_rename(const char* from, const char* to) {
  return is_refused("rename", to) ? -1 : __real_rename(from, to);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace shardwise::test {
namespace {

// After n steps, every value that it saves tells n.
class Counter {
 public:
  Counter(const Rank& rank, sw_comm* comm, fs::path path)
      : model(rank, 3, {{"a", Values(kCount)}, {"b", Values(kCount)}}, {sgd(1)}),
        path_(std::move(path)) {
    model.create(comm);
  }

  sw_status step_and_save(bool background = false) {
    model.backward({Values(kCount, -1), Values(kCount, -1)});
    model.step();
    const std::string text = std::to_string(++steps);
    const sw_blob blob = {"steps", text.data(), text.size(), 1, 0};
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.blobs = &blob;
    options.blob_count = 1;
    options.background = background ? 1 : 0;
    return save(model, path_, options);
  }

  void load_whole() {
    sw::check(load(model, path_));
    steps = std::stoi(blob_of(path_, "steps", 1).value());
    EXPECT_TRUE(same(join({model.weights(0), model.weights(1), model.tensor(1, "step")}),
                     Values(2 * kCount + 1, steps)));
  }

  SmallModel model;
  int steps = 0;

 private:
  static constexpr size_t kCount = 200;
  fs::path path_;
};

// Each job loads what the one before it left, and saves over that until one rank or both die.
TEST(Crash, LeavesTheOldCheckpointOrTheNewWheneverItComes) {
  const Scratch scratch;
  const auto saved = make_visible_to_ranks<std::atomic<int>>();
  std::mt19937 random(1);
  int interrupted = 0;
  for (int trial = 0; trial <= 200 && !HasFailure(); ++trial) {
    const int victim = trial % 2;
    const double moment = std::uniform_real_distribution(0.0, 1.0)(random);
    run_connected({.victim = victim}, [&](const Rank& rank, sw_comm* comm) {
      Counter counter(rank, comm, scratch);
      if (trial > 0) counter.load_whole();
      EXPECT_TRUE(counter.steps == *saved || counter.steps == *saved + 1);
      const auto start = std::chrono::steady_clock::now();
      sw::check(counter.step_and_save());
      const auto duration = std::chrono::steady_clock::now() - start;
      if (rank.rank != victim) *saved = counter.steps;

      // The timer starts with the save's first write.
      watcher = [&, is_set = false](const std::string&, const std::string&) mutable {
        if (std::exchange(is_set, true) || (rank.rank != victim && trial % 4 < 2)) return false;
        std::thread([&] {
          std::this_thread::sleep_for(duration * moment);
          rank.rank == victim ? static_cast<void>(raise(SIGKILL)) : _exit(HasFailure() ? 1 : 0);
        }).detach();
        return false;
      };
      try {
        while (sw::check(counter.step_and_save()) == SW_OK) {
          if (rank.rank != victim) *saved = counter.steps;
        }
      } catch (const sw::Error& error) {
        EXPECT_EQ(error.status(), SW_ERROR_PEER) << error.what();
      }
      _exit(HasFailure() ? 1 : 0);  // Before the timer can outlive what it refers to.
    });
    ASSERT_EQ(verify(scratch), SW_OK) << sw_last_error();
    interrupted += files_in(scratch).size() > 3 ? 1 : 0;
  }
  std::cout << interrupted << " crashes left files of an unfinished save\n";
  EXPECT_GT(interrupted, 0);
}

TEST(FullDisk, AtAnyCallFailsEveryRankAndLeavesAWholeCheckpoint) {
  const Scratch scratch;
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    Counter counter(rank, comm, scratch);
    sw::check(counter.step_and_save());
    for (const int culprit : {0, 1}) {
      int failures = 0;
      for (sw_status status = SW_ERROR_FILE; status != SW_OK; ++failures) {
        const int before = counter.steps;
        const bool background = failures % 2 == 1;
        watcher = [&, calls = 0](const std::string&, const std::string&) mutable {
          return rank.rank == culprit && calls++ == failures;
        };
        status = counter.step_and_save(background);
        if (background) status = sw_checkpoint_wait(counter.model, INFINITY);
        EXPECT_TRUE(status == SW_OK || fails(status, SW_ERROR_FILE,
                                             {"No space left", "rank " + std::to_string(culprit)}));
        counter.load_whole();
        EXPECT_TRUE(counter.steps == before + 1 || (status != SW_OK && counter.steps == before));
      }
      // A rank writes and syncs its shard, and rank 0 has five more calls for the manifest.
      EXPECT_GT(failures, culprit == 0 ? 2 + 5 : 2);
    }
  });
  EXPECT_EQ(files_in(scratch).size(), 3);
}

TEST(FullDisk, IsAlsoALimitOnTheSizeOfAFile) {
  const Scratch scratch;
  run_connected({SW_DEVICE_HOST, 1}, [&](const Rank& rank, sw_comm* comm) {
    Counter counter(rank, comm, scratch);
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit small = {1000, limit.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const sw_status status = counter.step_and_save();
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_TRUE(fails(status, SW_ERROR_FILE, {"ulimit -f"}));
  });
  EXPECT_TRUE(files_in(scratch).empty());
}

TEST(Saving, SyncsEverythingBeforeItsOneRenameAndTheFolderAfter) {
  const Scratch scratch;
  fs::create_directory(scratch / "parent");
  run_connected({SW_DEVICE_HOST, 1}, [&](const Rank& rank, sw_comm* comm) {
    Counter counter(rank, comm, scratch / "parent" / "folder");
    std::vector<std::string> calls;
    watcher = [&](const std::string& call, const std::string& file) {
      calls.push_back(call + " " +
                      (file == kManifest         ? "manifest"
                       : file.ends_with("draft") ? "draft"
                                                 : file.substr(0, 6)));
      return false;
    };
    sw::check(counter.step_and_save());
    calls.erase(std::unique(calls.begin(), calls.end()), calls.end());
    EXPECT_EQ(calls, (std::vector<std::string>{"sync parent", "write shard-", "sync shard-",
                                               "write draft", "sync draft", "sync folder",
                                               "rename manifest", "sync folder"}));
  });
}

TEST(Saving, InTheBackgroundLetsTrainingGoOnAndKeepsOthersOut) {
  const Scratch scratch;
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    Counter counter(rank, comm, scratch);
    Counter rival(rank, comm, scratch);
    std::atomic<bool> is_writing = false;
    std::atomic<bool> may_write = false;
    std::atomic<bool> is_full = false;
    watcher = [&](const std::string&, const std::string&) {
      for (is_writing = true; !may_write;) std::this_thread::yield();
      return is_full.load();
    };
    sw::check(counter.step_and_save(true));
    counter.model.backward({Values(200, 5)});
    counter.model.step();
    while (!is_writing) std::this_thread::yield();
    EXPECT_EQ(sw_checkpoint_wait(counter.model, 0), SW_PENDING);
    EXPECT_TRUE(fails(rival.step_and_save(), SW_ERROR_FILE, {"another save"}));
    may_write = true;
    counter.load_whole();
    EXPECT_EQ(counter.steps, 1);

    // After a failure that was not collected, a save reports its own outcome, and is made if it
    // can.
    is_full = true;
    sw::check(counter.step_and_save(true));
    EXPECT_TRUE(fails(counter.step_and_save(true), SW_ERROR_FILE, {"No space"}));
    sw::check(counter.step_and_save(true));
    sw::check(load(counter.model, scratch));  // It waits for the failure.
    is_full = false;
    sw::check(counter.step_and_save());
    EXPECT_EQ(blob_of(scratch, "steps", 1), std::to_string(counter.steps));
  });
}

TEST(Saving, InTheBackgroundIsFinishedAtTheEndAndDecidesTheStatus) {
  for (const bool is_full : {false, true}) {
    for (const bool destroys : {false, true}) {
      const Scratch scratch;
      const auto program = [&] {
        const sw::Comm comm = sw::make_comm();
        const Rank rank{0, 1, SW_DEVICE_HOST, false, SW_COMM_OPTIONS_INIT};
        auto counter = std::make_unique<Counter>(rank, comm.get(), scratch);
        watcher = [&](const std::string& call, const std::string& /*file*/) {
          std::this_thread::sleep_for(std::chrono::milliseconds(5));
          return is_full && call == "write";
        };
        sw::check(counter->step_and_save(true));
        if (destroys) counter.reset();
        std::exit(0);
      };
      EXPECT_EXIT(program(), testing::ExitedWithCode(is_full ? 1 : 0),
                  is_full ? "in the background has failed.*No space" : "");
      EXPECT_EQ(verify(scratch) == SW_OK, !is_full);
    }
  }
}

// The room that a save needs is that of the files at its first write.
TEST(Crash, LeavesNothingThatTakesTheRoomOfLaterSaves) {
  for (const std::string fatal_call : {"sync", "rename"}) {
    for (int survived = 0; survived < (fatal_call == "sync" ? 5 : 2); ++survived) {
      const Scratch scratch;
      const auto run = [&](const char* name, const decltype(watcher)& watch) {
        run_connected({.size = 1}, [&](const Rank& rank, sw_comm* comm) {
          SmallModel model(rank, 2, {{"w", {0}}});
          model.create(comm);
          const auto latest = sw::make<sw::Bytes>(sw_checkpoint_latest, scratch.c_str());
          if (latest != nullptr) sw::check(load(model, sw::view(latest.get())));
          watcher = watch;
          sw::check(save(model, scratch / name, keeping(1)));
        });
      };
      run("first", nullptr);
      run("second", [&, calls = 0](const std::string& call, const std::string&) mutable {
        if (call == fatal_call && calls++ == survived) _exit(0);
        return false;
      });
      run("third", [&](const std::string& call, const std::string& file) {
        if (call != "write" || !file.starts_with("shard-")) return false;
        const auto is_shard = [](const fs::path& p) { return p.extension() == ".safetensors"; };
        EXPECT_EQ(std::count_if(fs::recursive_directory_iterator(scratch), {}, is_shard), 2)
            << fatal_call << " " << survived;
        return false;
      });
    }
  }
}

TEST(Saving, GoesOnAfterOneSaveHasTimedOut) {
  const Scratch scratch;
  const auto has_timed_out = make_visible_to_ranks<std::atomic<bool>>();
  run_connected({.timeout = 5}, [&](const Rank& rank, sw_comm* comm) {
    Counter counter(rank, comm, scratch);
    watcher = [&](const std::string&, const std::string&) {
      while (rank.rank == 1 && !*has_timed_out)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return false;
    };
    EXPECT_TRUE(fails(counter.step_and_save(), SW_ERROR_FILE, {"too long", "rank 1"}));
    *has_timed_out = true;
    sw::check(counter.step_and_save());
    counter.load_whole();
    EXPECT_EQ(counter.steps, 2);
  });
}

TEST(Reading, TakesOnlyARanksOwnShards) {
  const Scratch scratch;
  constexpr size_t kCount = 3'000'000;
  save_one_step(scratch, 2, Values(kCount));
  run_connected({SW_DEVICE_HOST, 3}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 1, {{"w", Values(kCount)}}, {adamw(1, 0)});
    model.create(comm);
    bytes_read = 0;
    sw::check(load(model, scratch, loading(1, 0, /*verify_first=*/0)));
    // Each end of each of the three shards may be in the middle of a chunk.
    EXPECT_LT(bytes_read, 3 * (4 * kCount / 3 + 2 * (256 << 10)));
    EXPECT_GT(bytes_read, 3 * (4 * kCount / 3 - 1000));
  });
}

}  // namespace
}  // namespace shardwise::test
