// Runs an engine's saves, in the foreground or on a thread, and its snapshots, and keeps what lasts
// between them. serializer.hpp says what a save writes, and commit.hpp how it becomes a checkpoint.
#pragma once

#include <future>

#include "checkpoint/commit.hpp"
#include "checkpoint/loader.hpp"
#include "core/host/at_exit.hpp"

namespace shardwise::checkpoint {

// What to save, and where. See sw_save_options.
struct SaveRequest {
  Path folder;
  std::vector<StateCalls*> other_engines;
  std::vector<Blob> blobs;
  std::vector<Param> buffers;
  bool in_background = false;
  size_t keep_last = 0;
  bool skip_frozen = false;
};

class Saver {
 public:
  ~Saver() { finish_at_exit(); }

  // Saves `engine` and the request's other engines as one checkpoint. Collective. An error on any
  // rank, also of `make_request`, is an error on all.
  void save(StateCalls& engine, const std::function<SaveRequest()>& make_request, Stream stream);
  // The same for a snapshot, whose folder may be empty. It does not wait for a save in the
  // background. Returns false if the launcher holds no snapshots.
  bool snapshot(StateCalls& engine, const std::function<SaveRequest()>& make_request,
                Stream stream);

  // Returns whether no save is running after `seconds`.
  bool is_done_within(double seconds) const;
  // Waits for the save in the background, if there is one.
  void wait() const;
  // Waits for the save in the background, and throws its error, once.
  void take_outcome();

  // Goes on from a checkpoint that was loaded: later saves count as later than it, even if the
  // clock disagrees, and may remove the checkpoints of its rotation.
  void continue_from(const LoadResult& loaded);

 private:
  // Pauses the engines, and describes them in a checkpoint that is later than all before it.
  // `prepare` is the caller's own part of the first step, in which an error is one on all ranks.
  std::shared_ptr<Serializer> serialize(StateCalls& engine, const char* call, SaveRequest& request,
                                        const std::function<void()>& prepare, Stream stream);
  void connect(const Mesh& mesh);
  void write(Serializer& serializer, const SaveRequest& request);
  // Waits for the save in the background, and returns whether it has failed with nobody told.
  bool drop_outcome() noexcept;
  // Waits for the save in the background. If it has failed with nobody told, the process will not
  // end with status 0.
  void finish_at_exit() noexcept;

  // On the host, and apart from the engine's, so that a save can go on while training does.
  std::unique_ptr<Communicator> comm_;
  // The time of the latest checkpoint that was saved or loaded.
  int64_t latest_time_ = 0;
  // Only rank 0's is used.
  Rotation rotation_;
  std::future<void> running_;
  std::optional<AtExit> at_exit_;
};

}  // namespace shardwise::checkpoint
