// Folders of checkpoints: which are removed, and which is the latest.
#include "checkpoint/folder.hpp"
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

std::string latest_in(const fs::path& parent) {
  const auto path = sw::make<sw::Bytes>(sw_checkpoint_latest, parent.c_str());
  return path != nullptr ? fs::path(sw::view(path.get())).filename() : "none";
}

TEST(Folders, KeepTheLastCheckpointsAndAllThatIsNotOurs) {
  const Scratch scratch;
  const Scratch elsewhere;
  save_one_step(elsewhere, 1, {1});
  const fs::path parent = scratch / "runs" / "first";
  EXPECT_EQ(latest_in(parent), "none");
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.keep_last = 2;
    for (const std::string name : {"step-8", "step-9/", "step-10", "best"}) {
      sw::check(save(model, parent / name, options));
      EXPECT_EQ(latest_in(parent) + (name.ends_with('/') ? "/" : ""), name);
      if (rank.rank == 1 && name == "step-8") {
        put(parent / name / "notes.txt", "mine");
        fs::create_directory_symlink(elsewhere, parent / "link");
        fs::create_directory(parent / "unfinished");
        fs::create_directory(parent / "killed");
        put(parent / "killed" / "shardwise-0123456789abcdef.draft", "");
      }
    }
  });
  EXPECT_EQ(files_in(parent), (std::vector{parent / "best", parent / "link", parent / "step-10",
                                           parent / "step-8", parent / "unfinished"}));
  EXPECT_EQ(files_in(parent / "step-8"), std::vector{parent / "step-8" / "notes.txt"});
  EXPECT_EQ(verify(elsewhere), SW_OK);

  put(parent / "step-10" / kManifest, "{");
  sw_bytes* path = nullptr;
  EXPECT_TRUE(
      fails(sw_checkpoint_latest(parent.c_str(), &path), SW_ERROR_FILE, {"step-10", "move"}));
  fs::last_write_time(parent / "step-10" / kManifest,
                      fs::file_time_type::clock::now() - std::chrono::hours(1));
  EXPECT_EQ(latest_in(parent), "best");
}

TEST(Folders, StayInOrderWhenTheClockGoesBackAndBehindALink) {
  const Scratch scratch;
  const fs::path parent = scratch / "disk";
  save_one_step(scratch / "precious", 1, {1});
  save_one_step(parent / "future", 1, {1});
  checkpoint::Manifest manifest = checkpoint::read_manifest(parent / "future");
  manifest.time += int64_t{3600} * 1'000'000;
  put(parent / "future" / kManifest, checkpoint::format_manifest(manifest));
  fs::create_directory(parent / "inner");
  fs::create_directory_symlink(parent / "inner", scratch / "link");
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}}, {adamw(1, 0)});
    model.create(comm);
    sw::check(load(model, parent / "future"));
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.keep_last = 2;
    for (const char* name : {"c", "b", "a"}) {
      sw::check(save(model, scratch / "link" / ".." / name, options));
      EXPECT_EQ(latest_in(parent), name);
    }
  });
  EXPECT_EQ(files_in(parent),
            (std::vector{parent / "a", parent / "b", parent / "future", parent / "inner"}));
  EXPECT_EQ(verify(scratch / "precious"), SW_OK);
}

// One run of a program, which may resume, and then saves under these names.
void train(const fs::path& parent, const char* resumes, const std::vector<const char*>& names,
           size_t keep_last, const sw_load_options& how = SW_LOAD_OPTIONS_INIT) {
  run_connected({}, [&](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    if (resumes != nullptr) sw::check(load(model, parent / resumes, how));
    for (const char* name : names) sw::check(save(model, parent / name, keeping(keep_last)));
  });
}

std::string names_in_folder(const fs::path& folder) {
  return joined(files_in(folder), " ", [](const fs::path& p) { return p.filename().native(); });
}

TEST(Rotation, RemovesOnlyWhatThisLineOfTrainingSavedUnderRotation) {
  const Scratch run;
  train(run, nullptr, {"other-1", "other-2"}, 2);
  train(run, nullptr, {"step-1", "step-2"}, 2);
  train(run, "step-2", {"best"}, 0);
  fs::copy(run / "step-1", run / "copy");
  fs::copy(RELEASED_CHECKPOINT, run / "released");
  train(run, "best", {"step-3", "step-4", "step-5"}, 2);
  EXPECT_EQ(names_in_folder(run), "best copy other-1 other-2 released step-4 step-5");

  // Taking only the weights starts another line, and so does a fork for what comes after it.
  train(run, "step-5", {"tuned-1", "tuned-2"}, 1, loading(1, 1));
  train(run, "step-4", {"fork-1", "fork-2"}, 1);
  EXPECT_EQ(names_in_folder(run), "best copy fork-2 other-1 other-2 released step-5 tuned-2");
}

TEST(Latest, IsFoundOrIsAnError) {
  const Scratch run;
  const Scratch elsewhere;
  const auto is_refused = [&](const char* word) {
    sw_bytes* path = nullptr;
    return fails(sw_checkpoint_latest(run.c_str(), &path), SW_ERROR_FILE, {word, "may be"});
  };
  train(run, nullptr, {"old"}, 0);
  fs::last_write_time(run / "old" / kManifest,
                      fs::file_time_type::clock::now() - std::chrono::hours(1));
  EXPECT_EQ(latest_in(run / "old"), "old");
  fs::create_directory_symlink(elsewhere / "new", run / "link");
  EXPECT_TRUE(is_refused("follow the link"));
  train(elsewhere, nullptr, {"new"}, 0);
  EXPECT_EQ(latest_in(run), "link");

  const fs::path shard = files_in(elsewhere / "new")[1];
  fs::resize_file(shard, 8);
  EXPECT_TRUE(is_refused("another size"));
  fs::remove(shard);
  EXPECT_TRUE(is_refused("shard-00001"));
  fs::remove(elsewhere / "new" / kManifest);
  EXPECT_TRUE(is_refused("has shards, but no"));

  for (const fs::path& open : {fs::path(run), run / "old"}) fs::permissions(open, fs::perms::all);
  fs::remove(run / "link");
  train(run, nullptr, {"closed"}, 0);
  fs::permissions(run / "closed", fs::perms::none);
  run_ranks({.size = 1}, [&](const Rank& /*rank*/) {
    if (geteuid() == 0 && seteuid(65534) != 0) return;  // Root reads anything.
    EXPECT_TRUE(is_refused("Permission denied"));
    EXPECT_EQ(seteuid(getuid()), 0);
  });
  fs::permissions(run / "closed", fs::perms::owner_all);
}

}  // namespace
}  // namespace shardwise::test
