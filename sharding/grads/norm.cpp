#include "sharding/grads/norm.hpp"

namespace shardwise {

GradNorm::GradNorm(EngineContext& context)
    : ctx_(context),
      own_(ctx_.device().allocate((ctx_.layout.ranks() + 1 + ctx_.layout.param_count()) *
                                  sizeof(double))),
      totals_(ctx_.device().allocate(own_.bytes())),
      scalars_(ctx_.device().allocate_copy(std::vector<Scalars>{
          {.scaler = Scaler::starting(ctx_.config.scaler.value_or(ScalerRule{}))}})),
      used_(ctx_.device().allocate(ctx_.layout.param_count())) {}

void GradNorm::measure(GradShards& shards, double normalizer, const std::vector<double>& uses,
                       Stream stream) {
  Communicator& all = ctx_.mesh.all();
  if (normalizer != uploaded_normalizer_) {
    ctx_.device().upload(normalizer_in(own_), std::as_bytes(std::span(&normalizer, 1)), stream);
    uploaded_normalizer_ = normalizer;
  }
  if (uses != uploaded_uses_) {
    ctx_.device().upload(normalizer_in(own_) + 1, std::as_bytes(std::span(uses)), stream);
    uploaded_uses_ = uses;
  }
  ctx_.profiler.measure(Activity::kNorm, 0, all.size() > 1 ? own_.bytes() : 0, stream, [&] {
    shards.measure(own_.data<double>() + all.rank(), stream);
    all.run({{Kind::kAllReduce, Dtype::kF64, Op::kSum, 0, own_.bytes() / sizeof(double)},
             own_.data(),
             totals_.data(),
             "sw_engine_step or sw_engine_norm"},
            stream);
    ctx_.kernels().fold({ctx_.config.norm_type, totals_.data<double>()}, all.size(),
                        &scalars()->raw_norm, stream);
    const float* scale =
        uses_callers_scale_ ? &scalars()->callers_scale : &scaler()->progress.scale;
    ctx_.kernels().compute_clip({&scalars()->raw_norm,
                                 normalizer_in(totals_),
                                 scale,
                                 {},
                                 scaler(),
                                 skip_count(),
                                 &scalars()->earlier_skips},
                                &scalars()->unclipped, stream);
  });
}

// The loss scale has moved on, so the divisor comes from the result that `measure` left.
const ClipResult* GradNorm::compute_clip(const Clipping& clipping, Stream stream) {
  ctx_.kernels().compute_clip(
      {&scalars()->raw_norm, &scalars()->unclipped.divisor, nullptr, clipping}, &scalars()->clipped,
      stream);
  return &scalars()->clipped;
}

void GradNorm::find_used(const std::vector<double>& uses, uint8_t* used) {
  std::vector<uint8_t> known(uses.size());
  bool is_in_doubt = false;
  for (size_t param = 0; param < known.size(); ++param) {
    known[param] = uses[ctx_.config.owner(param)] != 0 ? 1 : 0;
    is_in_doubt |= used[param] != 0 && known[param] == 0;
  }
  if (ctx_.mesh.all().size() > 1) {
    const Stream stream = ctx_.mesh.stream();
    ctx_.device().upload(used_.data(), std::as_bytes(std::span(known)), stream);
    ctx_.mesh.all().run({{Kind::kAllReduce, Dtype::kU8, Op::kMax, 0, known.size()},
                         used_.data(),
                         used_.data(),
                         "sw_engine_find_used"},
                        stream);
    if (!is_in_doubt) return;
    ctx_.mesh.synchronize(stream);
    ctx_.device().copy_now(known.data(), used_.data(), known.size());
  }
  for (size_t param = 0; param < known.size(); ++param) {
    if (known[param] == 0) used[param] = 0;
  }
}

StepReport GradNorm::report(uint8_t* stepped) const {
  Scalars values{};
  ctx_.device().copy_now(&values, scalars(), sizeof values);
  const size_t params = stepped != nullptr ? ctx_.layout.param_count() : 0;
  std::vector<double> totals(1 + params);
  ctx_.device().copy_now(totals.data(), normalizer_in(totals_), totals.size() * sizeof(double));
  for (size_t param = 0; param < params; ++param) {
    stepped[param] = !values.unclipped.skip && totals[1 + ctx_.config.owner(param)] > 0 ? 1 : 0;
  }
  return {values.unclipped, totals[0], values.scaler.progress.scale};
}

}  // namespace shardwise
