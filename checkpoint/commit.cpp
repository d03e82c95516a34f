#include "checkpoint/commit.hpp"

#include "checkpoint/folder_lock.hpp"
#include "checkpoint/legacy_set.hpp"
#include "launch/report.hpp"

namespace shardwise::checkpoint {
namespace {

// Rank 0's part of a save. The constructor is step 1, `finish` is step 4, and the destructor is
// step 5, which also cleans up after a save that has failed.
class Commit {
 public:
  Commit(const Path& folder, std::string generation)
      : folder_(folder), generation_(std::move(generation)), lock_(folder) {
    // The disk may need their room. Where there are no locks, this also makes a rival save fail.
    remove_unfinished_saves(folder);
    File::create(draft());
  }

  ~Commit() {
    despite_errors([this] {
      if (!is_committed_) cancel_save(folder_, generation_);
      remove_orphan_shards(folder_);
    });
  }

  void finish(const Manifest& manifest) {
    const std::string text = format_manifest(manifest);
    require_file(is_present(draft()), folder_.native(), ": another save has taken the folder over");
    File file = File::overwrite(draft());
    file.append(std::as_bytes(std::span(text)));
    file.finish();
    sync_folder(folder_);  // The shards' names must be on disk before a manifest that needs them.
    rename_file(draft(), folder_ / kManifestName);  // This is the commit.
    is_committed_ = true;
    sync_folder(folder_);
    despite_errors([this] { remove_legacy_set(folder_); });
  }

 private:
  Path draft() const { return folder_ / draft_name(generation_); }

  Path folder_;
  std::string generation_;
  FolderLock lock_;
  bool is_committed_ = false;
};

}  // namespace

void write_checkpoint(Communicator& comm, const Path& folder, Manifest& manifest,
                      const OwnShards& shards, size_t keep_last, Rotation& rotation) try {
  manifest.generation = comm.text_from(0, random_tag(), kSaveCall);
  std::optional<Commit> commit;
  comm.all_or_none(kSaveCall, [&] {
    if (comm.rank() != 0) return;
    make_folder(folder);
    commit.emplace(folder, manifest.generation);
    if (keep_last > 0) {
      // An earlier run may have been killed before it could clean up, and the disk may have no room
      // for what it left beside one more checkpoint. What fails here is tried again after the save.
      despite_errors([&] {
        remove_killed_saves(folder);
        rotation.keep_beside(folder, keep_last);
      });
      rotation.add(folder, manifest.generation, keep_last);
    }
    manifest.rotation = rotation.ids();
  });

  std::vector<TemporaryFile> written;
  manifest.files.assign(shards.total, {});
  comm.all_or_none(kSaveCall, [&] {
    require_file(
        is_present(folder / draft_name(manifest.generation)), folder.native(),
        ": rank 0's draft is not there. All ranks must share the folder, and no other job.");
    for (const size_t index : shards.indices) {
      written.emplace_back(folder / shard_name(manifest.generation, index, shards.total));
      manifest.files[index] = shards.write(index, File::create(written.back().path()));
    }
  });

  // Once rank 0 has the checksums it may commit, even if we never hear of it.
  for (TemporaryFile& shard : written) shard.keep();
  // Each entry is zero on all ranks but one.
  const size_t bytes = shards.total * sizeof(FileChecksum);
  comm.run_on_host({{Kind::kAllReduce, Dtype::kU8, Op::kMax, 0, bytes},
                    manifest.files.data(),
                    manifest.files.data(),
                    kSaveCall});
  launch::tell_supervisor_to_watch();
  comm.all_or_none(kSaveCall, [&] {
    if (comm.rank() != 0) return;
    commit->finish(manifest);
    commit.reset();
    launch::tell_supervisor_progress(manifest.progress());
    if (keep_last == 0) return;
    about("the checkpoint is saved, but older ones are not removed",
          [&] { rotation.keep_beside(folder, keep_last - 1); });
  });
} catch (const Error& error) {
  if (error.status() != Status::kTimeout) throw;
  fail(Status::kFile, "the save took too long: ", error.what());  // The engine has not failed.
}

}  // namespace shardwise::checkpoint
