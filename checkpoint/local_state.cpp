#include "checkpoint/local_state.hpp"

#include "checkpoint/loader.hpp"
#include "checkpoint/serializer.hpp"
#include "sharding/agreement.hpp"

namespace shardwise::checkpoint {
namespace {

// The manifest of a local state names three files, of which only this rank's exists. The other two
// stand for the elements before and after its shards.
enum : uint8_t { kFileBefore, kOwnFile, kFileAfter, kFileCount };

// The NUL that ends the manifest's line, and that of the empty line.
constexpr std::string_view kEndOfText("\0\0", 2);

// Returns the lines before the manifest, which an engine must share with the state that it imports.
std::string first_lines(const EngineContext& context) {
  const Communicator& shards = context.mesh.shards();
  const Config& config = context.config;
  const std::string end(1, '\0');
  return cat("local state of Shardwise " SHARDWISE_VERSION, end, "shard ", shards.rank(), " of ",
             shards.size(), end, config.groups.size(), " groups, ", config.params.size(),
             " parameters, ", config.scaler ? "a scaler" : "no scaler", end);
}

// Takes all that this rank holds: its whole shards, and its own buffers.
Serializer serialize_own(const EngineState& engine) {
  Serializer serializer(engine, kOwnFile, [&](size_t param) {
    const ShardView own = engine.tensors.shard(param, engine.tensors.saved(param)[0].name);
    const size_t rest = engine.context.config.params[param].count() - own.values.count;
    const size_t before = std::min(own.first, rest);
    std::vector<StoredPiece> pieces = {
        {kFileBefore, before}, {kOwnFile, own.values.count}, {kFileAfter, rest - before}};
    std::erase_if(pieces, [](const StoredPiece& piece) { return piece.count == 0; });
    return pieces;
  });
  serializer.manifest().files.resize(kFileCount);
  return serializer;
}

size_t text_bytes(const EngineState& engine, const Manifest& manifest) {
  return first_lines(engine.context).size() + max_json_bytes(manifest) + kEndOfText.size();
}

// Returns a generation that the ranks share only if they export at the same moment.
std::string generation_of(uint64_t version, const Manifest& manifest) {
  const Scaler::Progress scaler = manifest.scaler.value_or(Scaler::Progress{});
  return hex(checksum(cat(version, " ", joined(manifest.params, " ", &StoredParam::step),
                          format_groups(manifest.groups), scaler.scale, " ", scaler.good_steps)));
}

std::unique_ptr<Archive> open_local_state(const EngineContext& context,
                                          std::span<const std::byte> state) {
  require(state.data() != nullptr, "state is NULL");
  require(state.size() <= kMaxCount, state.size(), " bytes are past the limit of 2^56");
  const std::string_view given(reinterpret_cast<const char*>(state.data()), state.size());
  const std::string lines = first_lines(context);
  if (const auto differing = first_difference(given.substr(0, lines.size()), lines)) {
    fail(Status::kArgument, "the state does not fit this engine: it has ", differing->first,
         " where the engine has ", differing->second);
  }
  const size_t end = given.find(kEndOfText, lines.size());
  require(end != given.npos, "the state has only ", state.size(), " bytes");
  Manifest manifest = parse_manifest(given.substr(lines.size(), end - lines.size()));
  require_file(manifest.files.size() == kFileCount, "it has no shard");
  const size_t bytes = end + kEndOfText.size() + manifest.files[kOwnFile].file_bytes;
  require(state.size() == bytes, "the state has ", state.size(), " bytes, but must have ", bytes);
  // The device copies, so that the loader can read straight into its memory.
  const auto read = [&device = context.device(), start = state.data() + end + kEndOfText.size()](
                        uint64_t offset, std::span<std::byte> into) {
    device.copy_now(into.data(), start + offset, into.size());
  };
  File shard = File::in_memory("the state", manifest.files[kOwnFile].file_bytes, read);
  return std::make_unique<Archive>(std::move(manifest), kOwnFile, std::move(shard));
}

}  // namespace

size_t local_state_bytes(StateCalls& engine) {
  Serializer serializer = serialize_own(engine.state());
  return text_bytes(engine.state(), serializer.manifest()) + serializer.in_memory().file_bytes;
}

void export_local_state(StateCalls& engine, std::span<std::byte> to, Stream stream) {
  const EngineState state = engine.pause_between_steps("sw_engine_export", stream);
  require(to.data() != nullptr, "state is NULL");
  Serializer serializer = serialize_own(state);
  Manifest& manifest = serializer.manifest();
  const size_t shard_start = text_bytes(state, manifest);
  const size_t bytes = shard_start + serializer.in_memory().file_bytes;
  require(to.size() == bytes, "the local state has ", bytes, " bytes, but state has ", to.size());

  read_progress(state, manifest);
  manifest.generation = generation_of(state.version, manifest);
  manifest.files[kOwnFile] = serializer.in_memory();
  serializer.write(to.data() + shard_start);
  std::string text =
      first_lines(state.context) + format_manifest(manifest) + std::string(kEndOfText);
  require(text.size() <= shard_start, "the manifest is longer than its bound");
  text.insert(text.size() - kEndOfText.size(), shard_start - text.size(), ' ');
  std::ranges::copy(std::as_bytes(std::span(text)), to.data());
}

void import_local_state(StateCalls& engine, std::span<const std::byte> from, Stream stream) try {
  const auto make_request = [&] {
    return LoadRequest{.archive = open_local_state(engine.state().context, from),
                       .verify_first = false,
                       .if_ranks_differ = "the ranks' states are from different moments"};
  };
  load(engine, "sw_engine_import", make_request, stream);
} catch (const Error& error) {
  if (error.status() != Status::kFile) throw;
  fail(Status::kArgument, "the state is damaged: ", error.what());  // The caller gave no file.
}

}  // namespace shardwise::checkpoint
