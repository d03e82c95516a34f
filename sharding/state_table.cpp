#include "sharding/state_table.hpp"

#include <algorithm>

namespace shardwise {

std::vector<StateSpec> StateTable::specs_of(size_t param) const {
  using enum StateSpec::Place;
  using enum StateSpec::Storage;
  using enum StateSpec::Peers;
  const Param& given = config_.params[param];
  const Encoding own{given.dtype()};
  const Encoding fp32{Dtype::kF32};
  const bool is_offloaded = config_.move_params_to_cpu;
  const StateSpec::Place optimizers = is_offloaded ? kHost : kDevice;
  constexpr bool kSaved = true;

  // Each row is: name, encoding, place, whether it is saved, storage, peers, reported as.
  if (given.role == Role::kBuffer) {
    return {{tensor::kWeights, own, kDevice, kSaved, kCallers},
            {tensor::kFlatBuffers, own, kDevice, !kSaved, kWhole, kNone, &MemoryUse::buffers}};
  }
  std::vector<StateSpec> specs = {{tensor::kWeights, own, kDevice, !given.has_master(),
                                   config_.keeps_weights() ? kWhole : kShard, kShardGroup,
                                   &MemoryUse::weights}};
  if (config_.gathers_encoded(given)) {
    specs.push_back({tensor::kEncodedWeights, Encoding::of(Codec::kInt8), kDevice, !kSaved, kShard,
                     kShardGroup, &MemoryUse::weights});
  }
  if (!given.has_master()) return specs;

  const bool is_trained = given.role == Role::kTrained;
  const bool is_corrected = is_trained && config_.is_corrected(own.dtype);
  const bool lags = is_trained && config_.sends_differences();
  const Encoding master = is_corrected ? own : fp32;
  const bool is_own_master = own == master && !is_offloaded && !lags;
  specs.push_back(
      {tensor::kMaster, master, optimizers, kSaved, is_own_master ? kInWeights : kShard});
  if (!is_trained) return specs;
  if (is_corrected)
    specs.push_back({tensor::kCorrection, Encoding::of(Codec::kCorrection), optimizers});
  if (lags) {
    specs.push_back({tensor::kSentWeights, own, kDevice, kSaved});
    specs.push_back({tensor::kEncodedDifferences, Encoding::of(config_.compress), kDevice, !kSaved,
                     kShard, kNone, &MemoryUse::buffers});
  }

  const Encoding sum{config_.sum_dtype(own.dtype)};
  if (is_offloaded) specs.push_back({tensor::kGrad, sum, kHost});
  if (!config_.move_grads_to_cpu) {
    specs.push_back({is_offloaded ? tensor::kDeviceGrad : tensor::kGrad, sum, kDevice, !kSaved,
                     kShard, kReplicas, &MemoryUse::gradients});
  }
  if (is_offloaded && own != master) {
    specs.push_back({tensor::kHostWeights, own, kHost, !kSaved, kShard, kNone});
  }
  specs.push_back({tensor::kStep, {Dtype::kI64}, kDevice, !kSaved, kScalar});
  for (int index = 0; index < config_.groups[given.group].moments(); ++index) {
    const Encoding narrow = Encoding::of(index == 0 ? Codec::kSquareRoot : Codec::kFourthRoot);
    specs.push_back(
        {tensor::kMoments.at(index), config_.state_bits == 8 ? narrow : fp32, optimizers, kSaved});
  }
  if (!config_.is_external(param)) return specs;
  for (const std::string& name : added_) specs.push_back({name, fp32, optimizers, kSaved});
  return specs;
}

// A bucket has a buffer for a tensor if any of its parameters has that tensor.
std::map<std::string, StateTable::Column> StateTable::columns() const {
  std::map<std::string, Column> columns;
  for (size_t param = 0; param < layout_.param_count(); ++param) {
    const size_t bucket = layout_.placement(param).bucket;
    for (const StateSpec& spec : specs_of(param)) {
      const bool is_whole = spec.storage == StateSpec::Storage::kWhole;
      if (!is_whole && spec.storage != StateSpec::Storage::kShard) continue;
      Column& column = columns[spec.name];
      column.spec = spec;
      column.shapes.resize(layout_.buckets().size());
      column.shapes[bucket] = spec.encoding.buffer_for(is_whole ? layout_.buckets()[bucket].count
                                                                : layout_.shard_length(bucket));
    }
  }
  return columns;
}

void StateTable::add(const std::string& name) {
  require(!name.empty() && name.find('/') == name.npos, "a state needs a name, without a slash");
  std::vector<std::string> taken = added_;
  taken.insert(taken.end(), {tensor::kWeights, tensor::kMaster, tensor::kGrad, tensor::kStep,
                             tensor::kSentWeights});
  taken.insert(taken.end(), tensor::kMoments.begin(), tensor::kMoments.end());
  require(std::ranges::count(taken, name) == 0, "the engine has a tensor named \"", name,
          "\" already");
  added_.push_back(name);
}

}  // namespace shardwise
