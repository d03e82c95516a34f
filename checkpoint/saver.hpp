// Saves an engine so that, whenever it stops, the folder holds the old checkpoint or the new one.
#pragma once

#include <future>

#include "checkpoint/rotation.hpp"
#include "checkpoint/snapshot.hpp"

namespace shardwise::checkpoint {

// As sw_save_options.
struct SaveRequest {
  Path folder;
  std::vector<Blob> blobs;
  bool in_background = false;
  size_t keep_last = 0;
  std::vector<Param> buffers = {};
};

class Saver {
 public:
  // Waits for a save in the background. If that has failed and the program was not told, the
  // process will not end with status 0. So it is if the process ends first.
  ~Saver() { finish_unasked(); }

  // Collective. An error of `read` on any rank is one on all.
  void save(Engine& engine, const std::function<SaveRequest()>& read, Stream stream);

  // Returns whether no save is running after `seconds`.
  bool is_done_within(double seconds) const;
  // For a save in the background.
  void wait() const;
  // Waits likewise, and throws its error, once.
  void take_outcome();

  // Later saves count as later than this, even if the clock disagrees.
  void follow(int64_t time) { latest_time_ = std::max(latest_time_, time); }
  // For a training that resumes from a checkpoint with these marks.
  void take_over(const std::vector<uint64_t>& marks) { rotation_.adopt(marks); }

 private:
  void connect(const Mesh& mesh);
  // Waits for a save in the background, and returns whether it has failed.
  bool drop_outcome() noexcept;
  void finish_unasked() noexcept;

  // On the host, and apart from the engine's, so that a save can go on while training does.
  std::unique_ptr<Communicator> comm_;
  int64_t latest_time_ = 0;
  // Only rank 0's is used.
  Rotation rotation_;
  std::future<void> running_;
  std::optional<AtExit> at_exit_;
};

}  // namespace shardwise::checkpoint
