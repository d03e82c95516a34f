// The norm of each parameter's summed gradient, which every rank has after a pass. So any one of
// them can look at the norms alone, and that takes no pass over the gradients.
//
// The reduction has left the norm of each block of this rank's slices. One kernel adds those up for
// each parameter, and one small all-reduce adds the ranks' results. That all-reduce is also the
// fence after which a rank may read the others' sums.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

class ParamNorms {
 public:
  // `parts` describes what this rank's slices have of each parameter. Tied ones have the same.
  ParamNorms(EngineContext& context, const std::vector<NormParts>& parts)
      : ctx_(context),
        parts_(ctx_.device().allocate_copy(parts)),
        powers_(ctx_.device().allocate(parts.size() * sizeof(double))) {}

  // Collective. Magnitudes are in order as integers too, with NaN on top, which NCCL's maximum of
  // floats would drop.
  void update(Stream stream) {
    const size_t count = ctx_.layout.param_count();
    const double p = ctx_.config.norm_type;
    ctx_.kernels().sum_powers(parts_.data<NormParts>(), count, p, powers_.data<double>(), stream);
    if (ctx_.layout.ranks() == 1) return;
    const bool is_max = norm_kind(p) == NormKind::kMax;
    const Signature sum{Kind::kAllReduce, is_max ? Dtype::kU64 : Dtype::kF64,
                        is_max ? Op::kMax : Op::kSum, 0, count};
    ctx_.mesh.all().run({sum, powers_.data(), powers_.data(), "sw_engine_backward_end"}, stream);
  }

  void copy_to(double* norms, Stream stream) const {
    ctx_.kernels().take_roots(powers_.data<double>(), ctx_.layout.param_count(),
                              ctx_.config.norm_type, norms, stream);
  }

 private:
  EngineContext& ctx_;
  Memory parts_;
  Memory powers_;
};

}  // namespace shardwise
