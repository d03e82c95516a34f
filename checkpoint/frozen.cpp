#include "checkpoint/frozen.hpp"

#include <numeric>

#include "checkpoint/tensor_file.hpp"
#include "kernels/host/loops.hpp"

namespace shardwise::checkpoint {
namespace {

// It is part of the format, and so does not follow the layout.
constexpr size_t kHashedBlock = 64;
static_assert(Layout::kAlignment % kHashedBlock == 0);
// How many elements are copied from the device at once.
constexpr size_t kCopiedElements = kHashedBlock << 12;

// Returns the sum of the hashes of a shard's blocks. Each is seeded with `seed` plus its number.
uint64_t hash_blocks(const ShardView& shard, Device& device, uint64_t seed) {
  const size_t most = std::min(kCopiedElements, shard.values.count);
  const Dtype dtype = shard.values.encoding.dtype;
  const bool widens = dtype == Dtype::kBF16 || dtype == Dtype::kF16;
  std::vector<std::byte> staged(shard.is_on_host ? 0 : most * size_of(dtype));
  std::vector<float> widened(widens ? most : 0);
  uint64_t sum = 0;
  for (size_t done = 0; done < shard.values.count; done += most) {
    Buffer run = shard.values.slice(done, std::min(most, shard.values.count - done)).stored();
    if (!shard.is_on_host) {
      device.copy_now(staged.data(), run.data, run.bytes());
      run.data = staged.data();
    }
    if (widens) {
      const void* from = run.data;
      run = {widened.data(), run.count, Dtype::kF32};
      host::sum({{{&from, 1}, 0, dtype}, run, {}, host::Output::kToCache});
    }
    for (size_t first = 0; first < run.count; first += kHashedBlock) {
      const Buffer block = run.slice(first, std::min(kHashedBlock, run.count - first));
      sum += checksum({static_cast<const std::byte*>(block.data), block.bytes()},
                      seed + (shard.first + done + first) / kHashedBlock);
    }
  }
  return sum;
}

}  // namespace

std::vector<size_t> frozen_params(const EngineState& engine) {
  const std::vector<Param>& params = engine.context.config.params;
  std::vector<size_t> frozen;
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].role == Role::kFrozen && !params[i].tie) frozen.push_back(i);
  }
  return frozen;
}

uint64_t checksum_term(const EngineState& engine, const std::vector<size_t>& params) {
  const Mesh& mesh = engine.context.mesh;
  if (mesh.replica_of(mesh.rank()) != 0) return 0;
  uint64_t term = 0;
  for (const size_t index : params) {
    const Param& param = engine.context.config.params[index];
    const uint64_t seed = checksum(cat(param.name, "[", joined(param.shape, ","), "]"));
    const ShardView shard = engine.tensors.shard(index, engine.tensors.saved(index)[0].name);
    term += (mesh.rank() == 0 ? seed : 0) + hash_blocks(shard, engine.context.device(), seed);
  }
  return term;
}

uint64_t add_terms(Communicator& all, uint64_t term, const char* call) {
  const std::vector<uint64_t> terms = all.share(term, call);
  return std::reduce(terms.begin(), terms.end());
}

uint64_t frozen_checksum(StateCalls& engine, Stream stream) {
  constexpr const char* kCall = "sw_checkpoint_frozen_checksum";
  const EngineState state = engine.pause_to_read(kCall, stream);
  Communicator& all = state.context.mesh.all();
  uint64_t term = 0;
  all.all_or_none(kCall, [&] { term = checksum_term(state, frozen_params(state)); });
  engine.check_writes(kCall, stream);
  return add_terms(all, term, kCall);
}

}  // namespace shardwise::checkpoint
