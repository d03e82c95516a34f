#include "checkpoint/saver.hpp"

#include "checkpoint/frozen.hpp"
#include "checkpoint/snapshots/take.hpp"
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

std::shared_ptr<Serializer> Saver::serialize(StateCalls& engine, const char* call,
                                             SaveRequest& request,
                                             const std::function<void()>& prepare, Stream stream) {
  std::vector<EngineState> engines = {engine.pause_to_read(call, stream)};
  Communicator& all = engines[0].context.mesh.all();
  std::shared_ptr<Serializer> serializer;
  uint64_t identity = 0;
  std::optional<uint64_t> frozen_term;
  all.all_or_none(call, [&] {
    prepare();
    for (StateCalls* other : request.other_engines) {
      engines.push_back(other->pause_to_read(call, stream));
    }
    identity = identity_of(engines) + (request.skip_frozen ? 1 : 0);
    if (request.skip_frozen) frozen_term = frozen_term_of(engines);
    // The program may change its folder before we have written.
    if (!request.folder.empty()) request.folder = std::filesystem::absolute(request.folder);
    serializer =
        std::make_shared<Serializer>(engines, request.blobs, request.buffers, request.skip_frozen);
    if (request.in_background) serializer->detach();
  });
  require(std::ranges::count(all.share(identity, call), identity) == all.size(),
          "the ranks have passed different engines or skip_frozen, so nothing is saved");
  engine.check_writes(call, stream);
  for (StateCalls* other : request.other_engines) other->check_writes(call, stream);
  if (frozen_term) serializer->manifest().frozen_checksum = add_terms(all, *frozen_term, call);
  const int64_t now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  latest_time_ = std::max(now, latest_time_ + 1);
  serializer->manifest().time = latest_time_;
  return serializer;
}

bool Saver::snapshot(StateCalls& engine, const std::function<SaveRequest()>& make_request,
                     Stream stream) {
  SaveRequest request;
  const auto prepare = [&] {
    request = make_request();
    require(request.keep_last == 0 && !request.in_background,
            "keep_last and background are only for saves, and must be 0 for a snapshot");
  };
  const auto serializer = serialize(engine, kSnapshotCall, request, prepare, stream);
  serializer->manifest().rotation = rotation_.ids();
  const bool is_held = take_snapshot(engine.state().context.mesh, *serializer, request.folder);
  latest_time_ = serializer->manifest().time;
  return is_held;
}

void Saver::save(StateCalls& engine, const std::function<SaveRequest()>& make_request,
                 Stream stream) {
  SaveRequest request;
  const auto prepare = [&] {
    request = make_request();
    wait();
    // A program that never asks would otherwise not learn that all its saves fail.
    if (drop_outcome()) request.in_background = false;
  };
  std::shared_ptr<Serializer> serializer = serialize(engine, kSaveCall, request, prepare, stream);
  connect(engine.state().context.mesh);

  if (!request.in_background) return write(*serializer, request);
  if (!at_exit_) {
    at_exit_.emplace([this](int status) {
      if (status == 0) finish_at_exit();
    });
  }
  running_ =
      std::async(std::launch::async, [this, request, kept = std::move(serializer)]() mutable {
        try {
          // The future would keep the copy until the next save.
          write(*std::exchange(kept, nullptr), request);
        } catch (const std::exception& error) {
          if (comm_->rank() == 0) {
            log(LogLevel::kError, cat("the save to ", request.folder.native(),
                                      " in the background has failed: ", error.what()));
          }
          throw;
        }
      });
}

void Saver::write(Serializer& serializer, const SaveRequest& request) {
  const OwnShards shard{
      .total = static_cast<size_t>(comm_->size()),
      .indices = {static_cast<size_t>(comm_->rank())},
      .write = [&](size_t /*index*/, File file) { return serializer.write(std::move(file)); }};
  write_checkpoint(*comm_, request.folder, serializer.manifest(), shard, request.keep_last,
                   rotation_);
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
