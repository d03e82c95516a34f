#include "checkpoint/loader.hpp"

#include "checkpoint/frozen.hpp"
#include "core/hash.hpp"
#include "sharding/io/host_copies.hpp"

namespace shardwise::checkpoint {
namespace {

constexpr size_t kNamesInError = 50;
// How many elements are read at once. For any type that is a whole number of chunks.
constexpr size_t kRunElements = kChunkBytes;
// How many weights of each tensor the ranks compare, if the archive has no generation.
constexpr size_t kSampledWeights = 256;

// Returns how many elements to read from `first` on, so as to stop where a chunk or a piece ends
// and read no chunk twice.
size_t run_length(const StoredParam& stored, size_t first) {
  auto piece = stored.pieces.begin();
  for (; first >= piece->count; ++piece) first -= piece->count;
  return std::min(kRunElements - first % kRunElements, piece->count - first);
}

// One rank's part of a load. Only `check_frozen` communicates.
class Loader {
 public:
  // Matches the names, and checks that this rank's pieces are there.
  Loader(const std::vector<EngineState>& engines, const LoadRequest& request)
      : request_(request),
        archive_(*request.archive),
        weights_only_(request.weights_only || !archive_.is_checkpoint()),
        match_(archive_, engines, weights_only_, request.naming) {
    require_fit();
    for_each_shard([&](const StoredParam& stored, const std::string& tensor, const ShardView& shard,
                       Device& /*device*/) {
      archive_.read(stored, tensor, shard.first, shard.values.count, nullptr);
    });
  }

  // Returns a hash of all that the ranks must have alike.
  uint64_t identity() {
    std::string text = cat(archive_.manifest().generation, int{weights_only_},
                           int{request_.verify_first}, int{request_.dry_run});
    for (const EngineMatch& each : match_.engines()) {
      text += ';';
      for (const ParamMatch& match : each.params) {
        text += cat(" ", match.param, " ",
                    archive_.is_checkpoint() ? 0 : archive_.sample(*match.stored, kSampledWeights));
      }
    }
    return fingerprint(text);
  }

  // Compares the engines' frozen weights with those that the archive has left out. Collective.
  void check_frozen(Communicator& all, const char* call) {
    const std::optional<uint64_t> expected = archive_.manifest().frozen_checksum;
    if (!expected) return;
    uint64_t term = 0;
    all.all_or_none(call, [&] {
      for (const EngineMatch& each : match_.engines())
        term += checksum_term(each.engine, each.frozen);
    });
    if (add_terms(all, term, call) == *expected) return;
    match_.note_other_frozen();
    require_fit();
  }

  // Returns the parameters that the load replaces in one of the engines.
  std::vector<size_t> params(size_t engine) const {
    std::vector<size_t> all;
    for (const ParamMatch& match : match_.engines()[engine].params) all.push_back(match.param);
    return all;
  }

  LoadResult result() const {
    std::string differences = match_.differences(SIZE_MAX);
    const bool resumes = !weights_only_ && !request_.dry_run && differences.empty();
    return {.differences = std::move(differences),
            .time = archive_.manifest().time,
            .rotation = resumes ? archive_.manifest().rotation : std::vector<uint64_t>()};
  }

  // Reads this rank's data into its shards, or without `keep` only checks it.
  void read_shards(bool keep) {
    std::vector<std::byte> staged;
    for_each_shard([&](const StoredParam& stored, const std::string& tensor, const ShardView& shard,
                       Device& device) {
      const Encoding encoding = shard.values.encoding;
      const bool is_plain = encoding.codec == Codec::kNone;
      if (keep && archive_.is_local_state() &&
          encoding == Encoding{archive_.stored_type(stored).carrier}) {
        return archive_.read_as(stored, tensor, shard.first, shard.values.stored());
      }
      const bool is_direct = keep && shard.is_on_host && is_plain;
      for (size_t done = 0, count = 0; done < shard.values.count; done += count) {
        count = round_up(run_length(stored, shard.first + done), is_plain ? 1 : kBlockSize);
        count = std::min(count, shard.values.count - done);
        const EncodedBuffer to = shard.values.slice(done, count);
        Buffer values{to.data, count, encoding.dtype};
        if (!is_direct) {
          staged.resize(std::max(staged.size(), values.bytes()));
          values.data = staged.data();
        }
        archive_.read_as(stored, tensor, shard.first + done, values);
        if (to.base.count > 0) check_range(stored, values, to.base.dtype);
        if (!keep || is_direct) continue;
        is_plain ? device.copy_now(to.data, values.data, values.bytes())
                 : write_encoded(values, to, device);
      }
    });
  }

  // Sets one engine's step counts, group settings and loss scale. It zeroes the optimizer state
  // that the archive does not give: of all parameters, or in a load of only the weights, of those
  // that an earlier load has left `damaged`.
  void set_progress(size_t index, const std::set<size_t>& damaged, Stream stream) const {
    const auto& [engine, params, frozen, groups, scaler] = match_.engines()[index];
    Device& device = engine.context.device();
    const Buffer on_device = engine.optimizer.steps();
    std::vector<int64_t> steps(on_device.count);
    device.copy_now(steps.data(), on_device.data, on_device.bytes());
    for (const ParamMatch& match : params) {
      if (weights_only_ && !damaged.contains(match.param)) continue;
      steps[match.param] = match.has_state ? match.stored->step : 0;
      if (match.has_state) continue;
      for (const std::string& state : optimizer_states(saved_states(engine, match.param))) {
        const Buffer values = engine.tensors.shard(match.param, state).values.stored();
        device.zero(values.data, values.bytes(), stream);
      }
    }
    device.copy_now(on_device.data, steps.data(), on_device.bytes());
    for (const auto& [group, settings] : groups) engine.optimizer.set_group(group, settings);
    if (scaler && engine.context.config.scaler) {
      device.copy_now(engine.scaler, &*scaler, sizeof *scaler);
    }
  }

 private:
  void require_fit() const {
    const std::string differences = match_.differences(kNamesInError);
    require(differences.empty() || !request_.strict, archive_.path().native(),
            " does not fit the engine, so nothing is loaded. ",
            archive_.is_local_state() ? "\n" : "A load that is not strict takes what does fit.\n",
            differences);
    const auto gets_nothing = [](const EngineMatch& each) { return each.params.empty(); };
    require(differences.empty() || !std::ranges::all_of(match_.engines(), gets_nothing),
            "nothing in ", archive_.path().native(), " fits the engine.\n", differences);
  }

  // Calls visit(stored parameter, stored tensor's name, shard, device) for each shard to load.
  template <class Visit>
  void for_each_shard(const Visit& visit) const {
    for (const EngineMatch& each : match_.engines()) {
      for (const ParamMatch& match : each.params) {
        const auto specs = each.engine.tensors.saved(match.param);
        for (size_t i = 0; i < specs.size(); ++i) {
          const std::string& name = specs[i].name;
          const bool is_stored =
              match.has_state && std::ranges::count(match.stored->states, name) > 0;
          // Where the archive does not say what the ranks last got, they get the exact weights.
          if (i > 0 && !is_stored && name != tensor::kSentWeights) continue;
          ShardView shard = each.engine.tensors.shard(match.param, name);
          if (!match.stored->type->is_arithmetic) {  // The archive counts its bytes.
            shard.first *= size_of(shard.values.encoding.dtype);
            shard.values = EncodedBuffer::plain({shard.values.data, shard.values.stored().bytes()});
          }
          visit(*match.stored, i > 0 && is_stored ? name : kWeights, shard,
                each.engine.context.device());
        }
      }
    }
  }

  const LoadRequest& request_;
  Archive& archive_;
  bool weights_only_;
  Match match_;
};

}  // namespace

LoadResult load(StateCalls& engine, const char* call,
                const std::function<LoadRequest()>& make_request, Stream stream) {
  std::vector<StateCalls*> engines = {&engine};
  std::vector<EngineState> states = {engine.pause_to_replace(call, stream)};
  Communicator& all = states[0].context.mesh.all();
  LoadRequest request;
  std::optional<Loader> loader;
  uint64_t identity = 0;
  all.all_or_none(call, [&] {
    request = make_request();
    for (StateCalls* other : request.other_engines) {
      engines.push_back(other);
      states.push_back(other->pause_to_replace(call, stream));
    }
    identity = loader.emplace(states, request).identity();
  });
  require(std::ranges::count(all.share(identity, call), identity) == all.size(),
          request.if_ranks_differ);
  loader->check_frozen(all, call);
  if (request.verify_first || request.dry_run) {
    all.all_or_none(call, [&] { loader->read_shards(false); });
  }
  if (request.dry_run) return loader->result();

  std::vector<std::set<size_t>> damaged;
  for (size_t i = 0; i < engines.size(); ++i) {
    damaged.push_back(engines[i]->damaged());
    engines[i]->mark_damaged(loader->params(i), stream);
  }
  about("the load stopped midway, and the engine will not step until one succeeds",
        [&] { all.all_or_none(call, [&] { loader->read_shards(true); }); });
  for (size_t i = 0; i < engines.size(); ++i) {
    engines[i]->restore(loader->params(i), stream,
                        [&] { loader->set_progress(i, damaged[i], stream); });
  }
  return loader->result();
}

}  // namespace shardwise::checkpoint
