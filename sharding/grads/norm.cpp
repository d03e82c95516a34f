#include "sharding/grads/norm.hpp"

namespace shardwise {

GradNorm::GradNorm(const EngineContext& context)
    : s_(context),
      own_(
          s_.device().allocate((s_.layout.ranks() + 1 + s_.layout.param_count()) * sizeof(double))),
      totals_(s_.device().allocate(own_.bytes())),
      scalars_(s_.device().allocate_copy(std::vector<Scalars>{
          {0, {}, {}, Scaler::starting(s_.config.scaler.value_or(ScalerRule{})), 1, {}}})),
      used_(s_.device().allocate(s_.layout.param_count())) {}

void GradNorm::take(GradShards& sums, double own_weight, const std::vector<double>& uses,
                    Stream stream) {
  Communicator& all = s_.mesh.all();
  if (always_uploads_ || own_weight != uploaded_weight_) {
    s_.device().upload(weight(own_), std::as_bytes(std::span(&own_weight, 1)), stream);
    uploaded_weight_ = own_weight;
  }
  if (always_uploads_ || uses != uploaded_uses_) {
    s_.device().upload(weight(own_) + 1, std::as_bytes(std::span(uses)), stream);
    uploaded_uses_ = uses;
  }
  s_.profiler.measure(Activity::kNorm, 0, all.size() > 1 ? own_.bytes() : 0, stream, [&] {
    sums.measure(own_.data<double>() + all.rank(), stream);
    all.run({{Kind::kAllReduce, Dtype::kF64, Op::kSum, 0, own_.bytes() / sizeof(double)},
             own_.data(),
             totals_.data(),
             "sw_engine_step or sw_engine_norm"},
            stream);
    s_.kernels().fold({s_.config.norm_type, totals_.data<double>()}, all.size(),
                      &scalars()->raw_norm, stream);
    const float* scale =
        uses_callers_scale_ ? &scalars()->callers_scale : &scaler()->progress.scale;
    s_.kernels().compute_clip(
        {&scalars()->raw_norm, weight(totals_), scale, {}, scaler(), skip_count()},
        &scalars()->unclipped, stream);
  });
}

// The loss scale has moved on, so the divisor comes from the first verdict.
const ClipResult* GradNorm::compute_clip(const Clipping& clipping, Stream stream) {
  s_.kernels().compute_clip(
      {&scalars()->raw_norm, &scalars()->unclipped.divisor, nullptr, clipping}, &scalars()->clipped,
      stream);
  return &scalars()->clipped;
}

void GradNorm::find_used(const std::vector<double>& uses, uint8_t* used) {
  std::vector<uint8_t> known(uses.size());
  bool is_in_doubt = false;
  for (size_t param = 0; param < known.size(); ++param) {
    known[param] = uses[s_.config.owner(param)] != 0 ? 1 : 0;
    is_in_doubt |= used[param] != 0 && known[param] == 0;
  }
  if (s_.mesh.all().size() > 1) {
    const Stream stream = s_.mesh.stream();
    s_.device().upload(used_.data(), std::as_bytes(std::span(known)), stream);
    s_.mesh.all().run({{Kind::kAllReduce, Dtype::kU8, Op::kMax, 0, known.size()},
                       used_.data(),
                       used_.data(),
                       "the end of a backward pass"},
                      stream);
    if (!is_in_doubt) return;
    s_.mesh.finish(stream);
    s_.device().copy_now(known.data(), used_.data(), known.size());
  }
  for (size_t param = 0; param < known.size(); ++param) {
    if (known[param] == 0) used[param] = 0;
  }
}

StepReport GradNorm::report(uint8_t* stepped) const {
  Scalars values{};
  s_.device().copy_now(&values, scalars(), sizeof values);
  const size_t params = stepped != nullptr ? s_.layout.param_count() : 0;
  std::vector<double> totals(1 + params);
  s_.device().copy_now(totals.data(), weight(totals_), totals.size() * sizeof(double));
  for (size_t param = 0; param < params; ++param) {
    stepped[param] = !values.unclipped.skip && totals[1 + s_.config.owner(param)] > 0 ? 1 : 0;
  }
  return {values.unclipped, totals[0], values.scaler.progress.scale};
}

}  // namespace shardwise
