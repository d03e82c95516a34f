#include "checkpoint/saver.hpp"

#include "checkpoint/folder_lock.hpp"
#include "core/deadline.hpp"
#include "core/log.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr const char* kCall = "sw_checkpoint_save";

// Rank 0's part: the manifest, which is a draft until all shards are on disk.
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
      if (!is_committed_) abandon(folder_, generation_);
      remove_strays(folder_);
    });
  }

  void finish(const Manifest& manifest) {
    const std::string text = format_manifest(manifest);
    demand(is_present(draft()), folder_.native(), ": another save has taken the folder over");
    File file = File::overwrite(draft());
    file.append(std::as_bytes(std::span(text)));
    file.finish();
    sync_folder(folder_);  // The shards' names must be on disk before a manifest that needs them.
    const Path path = folder_ / kManifestName;
    if (rename(draft().c_str(), path.c_str()) != 0) fail_on(path, "put it in place");
    is_committed_ = true;
    sync_folder(folder_);
  }

 private:
  Path draft() const { return folder_ / draft_name(generation_); }

  Path folder_;
  std::string generation_;
  FolderLock lock_;
  bool is_committed_ = false;
};

// An earlier run may have been killed before it could tidy up, and the disk may have no room for
// what it left beside one more checkpoint. What fails here is tried again after the save.
void make_room(const SaveRequest& request, Rotation& rotation) {
  despite_errors([&] {
    remove_killed_saves(request.folder);
    rotation.keep_beside(request.folder, request.keep_last);
  });
}

void write_checkpoint(Communicator& comm, Snapshot& snapshot, const SaveRequest& request,
                      Rotation& rotation) try {
  const Path& folder = request.folder;
  Manifest& manifest = snapshot.manifest();
  manifest.generation = comm.text_from(0, random_tag(), kCall);
  std::optional<Commit> commit;
  comm.all_or_none(kCall, [&] {
    if (comm.rank() != 0) return;
    make_folder(folder);
    commit.emplace(folder, manifest.generation);
    if (request.keep_last > 0) {
      make_room(request, rotation);
      rotation.add(folder, manifest.generation, request.keep_last);
    }
    manifest.rotation = rotation.marks();
  });

  Provisional shard(folder / shard_name(manifest.generation, comm.rank(), comm.size()));
  FileChecksum seal;
  comm.all_or_none(kCall, [&] {
    demand(is_present(folder / draft_name(manifest.generation)), folder.native(),
           ": rank 0's draft is not there. All ranks must share the folder, and no other job.");
    seal = snapshot.write(File::create(shard.path()));
  });

  // Once rank 0 has the seals it may commit, even if we never hear of it.
  shard.keep();
  manifest.seals = comm.share(seal, kCall);
  comm.all_or_none(kCall, [&] {
    if (comm.rank() != 0) return;

    commit->finish(manifest);
    commit.reset();
    if (request.keep_last == 0) return;
    about("the checkpoint is saved, but older ones are not removed",
          [&] { rotation.keep_beside(folder, request.keep_last - 1); });
  });
} catch (const Error& error) {
  if (error.status() != Status::kTimeout) throw;
  fail(Status::kFile, "the save took too long: ", error.what());  // The engine has not failed.
}

}  // namespace

void Saver::save(Engine& engine, const std::function<SaveRequest()>& read, Stream stream) {
  const EngineState state = engine.pause_to_read(kCall, stream);
  Communicator& all = state.context.mesh.all();
  SaveRequest request;
  std::shared_ptr<Snapshot> snapshot;
  all.all_or_none(kCall, [&] {
    request = read();
    check_is_local(request.folder);
    wait();
    // A program that never asks would otherwise not learn that all its saves fail.
    if (drop_outcome()) request.in_background = false;
    // The program may change its folder while we write.
    request.folder = std::filesystem::absolute(request.folder);
    snapshot = std::make_shared<Snapshot>(state, request.blobs, request.buffers);
    if (request.in_background) snapshot->detach();
  });
  connect(state.context.mesh);
  const int64_t now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  snapshot->manifest().time = latest_time_ = std::max(now, latest_time_ + 1);

  if (!request.in_background) return write_checkpoint(*comm_, *snapshot, request, rotation_);
  if (!at_exit_) {
    at_exit_.emplace([this](int status) {
      if (status == 0) finish_unasked();
    });
  }
  running_ = std::async(std::launch::async, [this, request, kept = std::move(snapshot)]() mutable {
    try {
      // The future would keep the copy until the next save.
      write_checkpoint(*comm_, *std::exchange(kept, nullptr), request, rotation_);
    } catch (const std::exception& error) {
      if (comm_->rank() == 0) {
        log(LogLevel::kError, cat("the save to ", request.folder.native(),
                                  " in the background has failed: ", error.what()));
      }
      throw;
    }
  });
}

bool Saver::drop_outcome() noexcept {
  try {
    if (running_.valid()) running_.get();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void Saver::finish_unasked() noexcept {
  if (!drop_outcome()) return;
  log(LogLevel::kError, "the last save has failed, so this process will not end with status 0");
  AtExit::fail();
}

// A slow disk may have made the last save time out, and that need not be the end of saving.
void Saver::connect(const Mesh& mesh) {
  try {
    if (comm_) comm_->check();
  } catch (const Error&) {
    comm_.reset();
  }
  const std::vector<uint8_t> has = mesh.all().share(uint8_t{comm_ != nullptr}, kCall);
  if (std::count(has.begin(), has.end(), 0) > 0) comm_ = mesh.all().split_on_host(mesh.rank());
}

bool Saver::is_done_within(double seconds) const {
  return !running_.valid() ||
         running_.wait_until(Deadline(seconds).end()) == std::future_status::ready;
}

void Saver::wait() const {
  wait_for_own_thread([this](double seconds) { return is_done_within(seconds); });
}

void Saver::take_outcome() {
  wait();
  if (running_.valid()) running_.get();
}

}  // namespace shardwise::checkpoint
