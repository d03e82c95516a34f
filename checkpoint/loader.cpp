#include "checkpoint/loader.hpp"

#include "checkpoint/match.hpp"
#include "core/hash.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr const char* kLoad = "sw_checkpoint_load";
constexpr size_t kNamesInError = 50;
// Elements that are read at once. For any type that is whole chunks.
constexpr size_t kRun = kChunkBytes;

class Loader {
 public:
  Loader(const EngineState& engine, LoadRequest request)
      : engine_(engine),
        device_(engine.context.device()),
        request_(std::move(request)),
        archive_(request_.path),
        weights_only_(request_.weights_only || !archive_.is_checkpoint()),
        match_(archive_, engine.context.config, engine.optimizer, weights_only_, request_.skipped) {
    if (request_.strict && !match_.misfits.empty()) {
      fail(Status::kArgument, request_.path.native(),
           " does not fit the engine, so nothing is loaded. ",
           "A load that is not strict takes what does fit.\n", match_.differences(kNamesInError));
    }
    if (match_.pairs.empty() && !match_.misfits.empty()) {
      fail(Status::kArgument, "nothing in ", request_.path.native(), " fits the engine.\n",
           match_.differences(kNamesInError));
    }
    for_each_shard(
        [&](const StoredParam& stored, const std::string& tensor, const ShardView& shard) {
          archive_.read(stored, tensor, shard.first, shard.values.count, nullptr);
        });
  }

  // What the ranks must have alike. Ordinary weights have no generation, so a sample stands in.
  uint64_t identity() {
    std::string text = cat(archive_.manifest().generation, int{weights_only_},
                           int{request_.verify_first}, int{request_.dry_run});
    for (const Match::Pair& pair : match_.pairs) {
      text += cat(" ", pair.param, " ",
                  archive_.is_checkpoint() ? 0 : archive_.sample(*pair.stored, 256));
    }
    return fingerprint(text);
  }

  std::vector<size_t> params() const {
    std::vector<size_t> all(match_.pairs.size());
    std::transform(match_.pairs.begin(), match_.pairs.end(), all.begin(),
                   [](const auto& pair) { return pair.param; });
    return all;
  }

  const LoadRequest& request() const { return request_; }
  Loaded outcome() const {
    const bool resumes = !weights_only_ && !request_.dry_run && match_.misfits.empty();
    return {match_.differences(SIZE_MAX), archive_.manifest().time,
            resumes ? archive_.manifest().rotation : std::vector<uint64_t>()};
  }

  // Without `keep`, it only checks the data.
  void read_shards(bool keep) {
    std::vector<double> staged(kRun);
    for_each_shard(
        [&](const StoredParam& stored, const std::string& tensor, const ShardView& shard) {
          const bool is_direct = keep && shard.is_on_host;
          for (size_t done = 0, count = 0; done < shard.values.count; done += count) {
            count = std::min(run_at(stored, shard.first + done), shard.values.count - done);
            const Buffer to = shard.values.slice(done, count);
            archive_.read_as(stored, tensor, shard.first + done,
                             is_direct ? to : Buffer{staged.data(), count, to.dtype});
            if (keep && !is_direct) device_.copy_now(to.data, staged.data(), to.bytes());
          }
        });
  }

  // Optimizer state that does not fit its new weights starts anew, as does any that is `spoiled`.
  void set_the_rest(const std::set<size_t>& spoiled, Stream stream) const {
    const Buffer on_device = engine_.optimizer.steps();
    std::vector<int64_t> steps(on_device.count);
    device_.copy_now(steps.data(), on_device.data, on_device.bytes());
    for (const Match::Pair& pair : match_.pairs) {
      if (weights_only_ && !spoiled.contains(pair.param)) continue;
      steps[pair.param] = pair.has_state ? pair.stored->step : 0;
      if (pair.has_state) continue;
      for (const std::string& name : engine_.optimizer.names(pair.param)) {
        const Buffer values = engine_.tensors.shard(pair.param, name).values;
        device_.zero(values.data, values.bytes(), stream);
      }
    }
    device_.copy_now(on_device.data, steps.data(), on_device.bytes());

    const Manifest& manifest = archive_.manifest();
    for (const auto& [group, settings] : match_.groups)
      engine_.optimizer.set_group(group, settings);
    if (!weights_only_ && manifest.scaler && engine_.context.config.scaler) {
      device_.copy_now(engine_.scaler, &*manifest.scaler, sizeof(Scaler::Progress));
    }
  }

 private:
  using Visit =
      std::function<void(const StoredParam&, const std::string& tensor, const ShardView&)>;

  void for_each_shard(const Visit& visit) const {
    for (const Match::Pair& pair : match_.pairs) {
      const std::vector<std::string> names = engine_.tensors.lasting_names(pair.param);
      for (size_t i = 0; i < (pair.has_state ? names.size() : 1); ++i) {
        ShardView shard = engine_.tensors.shard(pair.param, names[i]);
        if (!pair.stored->type->is_arithmetic) {  // The archive counts its bytes.
          shard.first *= size_of(shard.values.dtype);
          shard.values = {shard.values.data, shard.values.bytes()};
        }
        visit(*pair.stored, i == 0 ? kWeights : names[i], shard);
      }
    }
  }

  // How far to read from an element on, so as to stop where a chunk ends and read none twice.
  static size_t run_at(const StoredParam& stored, size_t first) {
    auto piece = stored.pieces.begin();
    for (; first >= piece->count; ++piece) first -= piece->count;
    return std::min(kRun - first % kRun, piece->count - first);
  }

  const EngineState& engine_;
  Device& device_;
  LoadRequest request_;
  Archive archive_;
  bool weights_only_;
  Match match_;
};

}  // namespace

Loaded load(Engine& engine, const std::function<LoadRequest()>& read, Stream stream) {
  const EngineState state = engine.pause_to_replace(kLoad, stream);
  Communicator& all = state.context.mesh.all();
  std::optional<Loader> loader;
  uint64_t identity = 0;
  all.all_or_none(kLoad, [&] { identity = loader.emplace(state, read()).identity(); });
  const std::vector<uint64_t> identities = all.share(identity, kLoad);
  require(std::count(identities.begin(), identities.end(), identities[0]) == all.size(),
          "the ranks have different checkpoints or options, so nothing is loaded: all must share "
          "the path");
  const LoadRequest& request = loader->request();
  if (request.verify_first || request.dry_run) {
    all.all_or_none(kLoad, [&] { loader->read_shards(false); });
  }
  if (request.dry_run) return loader->outcome();

  const std::set<size_t> spoiled = engine.spoiled();
  engine.spoil(loader->params());
  about("the load stopped midway, and the engine will not step until one succeeds",
        [&] { all.all_or_none(kLoad, [&] { loader->read_shards(true); }); });
  engine.restore(loader->params(), stream, [&] { loader->set_the_rest(spoiled, stream); });
  return loader->outcome();
}

}  // namespace shardwise::checkpoint
