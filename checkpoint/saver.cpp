#include "checkpoint/saver.hpp"

#include "checkpoint/frozen.hpp"
#include "core/deadline.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"

namespace shardwise::checkpoint {
namespace {

// Returns a hash of the engines' parameters and of where they lie. Only rank 0 writes the manifest,
// so a rank that passed other engines would write a shard that does not fit it.
uint64_t identity_of(const std::vector<EngineState>& engines) {
  std::string text;
  for (const EngineState& engine : engines) {
    const Layout& layout = engine.context.layout;
    text += cat(";", layout.shard_count());
    for (size_t i = 0; i < layout.param_count(); ++i) {
      text += cat(" ", engine.context.config.params[i].name, " ", layout.placement(i).offset);
    }
  }
  return fingerprint(text);
}

// Returns this rank's term of the checksum of the engines' frozen parameters, if they have any.
std::optional<uint64_t> frozen_term_of(const std::vector<EngineState>& engines) {
  std::optional<uint64_t> term;
  for (const EngineState& engine : engines) {
    const std::vector<size_t> frozen = frozen_params(engine);
    if (!frozen.empty()) term = term.value_or(0) + checksum_term(engine, frozen);
  }
  return term;
}

}  // namespace

void Saver::save(StateCalls& engine, const std::function<SaveRequest()>& make_request,
                 Stream stream) {
  std::vector<EngineState> engines = {engine.pause_to_read(kSaveCall, stream)};
  const Mesh& mesh = engines[0].context.mesh;
  Communicator& all = mesh.all();
  SaveRequest request;
  std::shared_ptr<Snapshot> snapshot;
  uint64_t identity = 0;
  std::optional<uint64_t> frozen_term;
  all.all_or_none(kSaveCall, [&] {
    request = make_request();
    check_is_local(request.folder);
    for (StateCalls* other : request.other_engines) {
      engines.push_back(other->pause_to_read(kSaveCall, stream));
    }
    identity = identity_of(engines) + (request.skip_frozen ? 1 : 0);
    if (request.skip_frozen) frozen_term = frozen_term_of(engines);
    wait();
    // A program that never asks would otherwise not learn that all its saves fail.
    if (drop_outcome()) request.in_background = false;
    // The program may change its folder while we write.
    request.folder = std::filesystem::absolute(request.folder);
    snapshot =
        std::make_shared<Snapshot>(engines, request.blobs, request.buffers, request.skip_frozen);
    if (request.in_background) snapshot->detach();
  });
  require(std::ranges::count(all.share(identity, kSaveCall), identity) == all.size(),
          "the ranks have passed different engines or skip_frozen, so nothing is saved");
  engine.check_writes(kSaveCall, stream);
  for (StateCalls* other : request.other_engines) other->check_writes(kSaveCall, stream);
  if (frozen_term) snapshot->manifest().frozen_checksum = add_terms(all, *frozen_term, kSaveCall);
  connect(mesh);
  const int64_t now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  latest_time_ = std::max(now, latest_time_ + 1);
  snapshot->manifest().time = latest_time_;

  if (!request.in_background) return write_checkpoint(*comm_, *snapshot, request, rotation_);
  if (!at_exit_) {
    at_exit_.emplace([this](int status) {
      if (status == 0) finish_at_exit();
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

void Saver::continue_from(const LoadResult& loaded) {
  latest_time_ = std::max(latest_time_, loaded.time);
  rotation_.adopt(loaded.rotation);
}

bool Saver::drop_outcome() noexcept {
  try {
    if (running_.valid()) running_.get();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void Saver::finish_at_exit() noexcept {
  if (!drop_outcome()) return;
  log(LogLevel::kError, "the last save has failed, so this process will not end with status 0");
  AtExit::fail();
}

// Makes the communicator for saves, or makes it anew if it has failed on any rank. A slow disk may
// have made the last save time out, and that need not be the end of saving.
void Saver::connect(const Mesh& mesh) {
  try {
    if (comm_) comm_->check();
  } catch (const Error&) {
    comm_.reset();
  }
  const std::vector<uint8_t> is_connected = mesh.all().share(uint8_t{comm_ != nullptr}, kSaveCall);
  if (std::ranges::count(is_connected, 0) > 0) comm_ = mesh.all().split_on_host(mesh.rank());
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
