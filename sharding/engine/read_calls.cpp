#include "sharding/engine/read_calls.hpp"

namespace shardwise {
namespace {

constexpr const char* kRead = "sw_engine_read";
constexpr CallOrder::Phases kWithSums = {Phase::kEmpty, Phase::kLocal, Phase::kReduced,
                                         Phase::kMeasured};

}  // namespace

const char* ReadCalls::sums_of(size_t param) const {
  tensors_.spec(param, tensor::kGrad);
  return reducer_.shards().tensor();
}

ShardView ReadCalls::shard(size_t param, const std::string& name) {
  if (name == tensor::kGradSum) {
    const ShardView own = tensors_.shard_in(sums_of(param), param, ctx_.config.move_grads_to_cpu);
    writes_.note_lent(name);
    return own;
  }
  tensors_.spec(param, name);
  require(name != tensor::kStep, "\"step\" has no shards: use sw_engine_get_tensor");
  const ShardView own = tensors_.shard(param, name);
  require(own.values.codec() == Codec::kNone, "with state_bits 8, \"", name,
          "\" has no shard of floats: use sw_engine_read and sw_engine_set_tensor");
  writes_.note_lent(name);
  return own;
}

void ReadCalls::check_values(size_t param, const std::string& name, size_t bytes,
                             Buffer values) const {
  require(values.count == bytes, "\"", name, "\" of ", ctx_.config.params[param].title(), " has ",
          bytes, " bytes, but values has ", values.count);
  require(values.data != nullptr || bytes == 0, "values is NULL");
}

void ReadCalls::read(size_t param, const std::string& name, Buffer values, Stream stream) {
  if (name == tensor::kGradSum || name == tensor::kLocalGrad) {
    return read_gradient(param, name, values, stream);
  }
  require(name != tensor::kGrad, "a rank cannot read \"grad\" alone: read \"", tensor::kGradSum,
          "\", or call sw_engine_get_tensor");
  const bool is_of_pass = name == tensor::kPassWeights;
  const std::string stored = is_of_pass ? tensor::kWeights : name;
  const Buffer shape = tensors_.shape(param, stored);
  check_values(param, name, shape.bytes(), values);
  guard_.order().expect_intact(kRead);
  guard_.run(CallKind::kRecoverable, stream, [&] {
    ctx_.mesh.synchronize(stream);
    ctx_.mesh.synchronize(ctx_.gather_stream());
    const size_t bucket = ctx_.layout.placement(param).bucket;
    if (is_of_pass && ctx_.state.held(tensor::kEncodedWeights, bucket).count > 0) {
      return tensors_.read_shards(tensor::kEncodedWeights, param, shape.dtype, values.data);
    }
    tensors_.read(param, stored, values.data, stream);
  });
}

void ReadCalls::read_gradient(size_t param, const std::string& name, Buffer values, Stream stream) {
  const char* sums = sums_of(param);
  check_values(param, name, tensors_.shape(param, tensor::kGrad).bytes(), values);
  guard_.order().expect_phase(kRead, kWithSums);
  if (name == tensor::kGradSum) reducer_.shards().expect_not_freed(kRead);
  guard_.run(CallKind::kRecoverable, stream, [&] {
    ctx_.mesh.synchronize(stream);
    ctx_.mesh.synchronize(ctx_.mesh.stream());
    if (name == tensor::kGradSum)
      return tensors_.read_shards(sums, param, Dtype::kF32, values.data);
    tensors_.add_up(reducer_.local_parts(param), values, stream);
  });
}

void ReadCalls::grad_norms(double* norms, Stream stream) {
  constexpr const char* kCall = "sw_engine_grad_norms";
  if (ctx_.config.inference) out_of_order(kCall, "this engine was created for inference");
  guard_.order().expect_phase(kCall, kWithSums);
  ctx_.device().check({norms, ctx_.layout.param_count(), Dtype::kF64}, "norms");
  guard_.run(CallKind::kBetweenPasses, stream,
             [&] { reducer_.shards().param_norms().copy_to(norms, stream); });
}

}  // namespace shardwise
