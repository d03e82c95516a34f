#include "checkpoint/saver.hpp"

#include "core/deadline.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr const char* kCall = "sw_checkpoint_save";

// Failed saves may have left files, and the disk may need their room.
void remove_leftovers(const Path& folder) {
  try {
    remove_strays(folder, lacks_manifest(folder) ? "none" : read_manifest(folder).generation);
  } catch (const Error&) {
    // With a damaged manifest, nothing says which shards are worth keeping.
  }
}

// Rank 0's part: the manifest, which is a draft until all shards are on disk.
class Commit {
 public:
  Commit(const Path& folder, const std::string& generation)
      : folder_(folder), lock_(folder), draft_(folder / draft_name(generation)) {
    remove_leftovers(folder);
    file_.emplace(File::create(draft_.path()));
  }

  void finish(const Manifest& manifest) {
    const std::string text = format_manifest(manifest);
    file_->write(0, std::as_bytes(std::span(text)));
    file_->sync();
    sync_folder(folder_);  // The shards' names must be on disk before a manifest that needs them.
    draft_.rename_to(folder_ / kManifestName);
    sync_folder(folder_);
    remove_strays(folder_, manifest.generation);
  }

 private:
  Path folder_;
  FolderLock lock_;
  Provisional draft_;
  std::optional<File> file_;
};

void write_checkpoint(Communicator& comm, Snapshot& snapshot, const SaveRequest& request) try {
  const Path& folder = request.folder;
  Manifest& manifest = snapshot.manifest();
  manifest.generation = comm.text_from(0, random_tag(), kCall);
  std::optional<Commit> commit;
  comm.all_or_none(kCall, [&] {
    if (comm.rank() != 0) return;
    make_folder(folder);
    commit.emplace(folder, manifest.generation);
  });

  Provisional shard(folder / shard_name(manifest.generation, comm.rank(), comm.size()));
  Seal seal;
  comm.all_or_none(kCall, [&] {
    std::error_code ignored;
    demand(std::filesystem::exists(folder / draft_name(manifest.generation), ignored),
           folder.native(),
           ": it is not the folder that rank 0 writes to: all ranks must share it");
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
          [&] { keep_last(folder, request.keep_last); });
  });
} catch (const Error& error) {
  if (error.status() != Status::kTimeout) throw;
  fail(Status::kFile, "the save took too long: ", error.what());  // The engine has not failed.
}

}  // namespace

void Saver::save(Engine& engine, const std::function<SaveRequest()>& read, Stream stream) {
  const EngineState state = engine.pause_to_read(kCall, stream);
  Communicator& all = state.setting.mesh.all();
  SaveRequest request;
  std::shared_ptr<Snapshot> snapshot;
  all.all_or_none(kCall, [&] {
    about("nothing is saved, because the save before this one failed", [&] { take_outcome(); });
    request = read();
    // The program may change its folder while we write.
    request.folder = std::filesystem::absolute(request.folder);
    snapshot = std::make_shared<Snapshot>(state, request.blobs);
    if (request.in_background) snapshot->detach();
  });
  connect(state.setting.mesh);
  const int64_t now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  snapshot->manifest().time = latest_time_ = std::max(now, latest_time_ + 1);

  if (!request.in_background) return write_checkpoint(*comm_, *snapshot, request);
  running_ = std::async(std::launch::async, [this, request, kept = std::move(snapshot)]() mutable {
    // The future would keep the copy until the next save.
    write_checkpoint(*comm_, *std::exchange(kept, nullptr), request);
  });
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
