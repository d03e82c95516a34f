// The scalar side of an optimizer step. It runs on the device, so that the host need not know the
// norm, whether the step is skipped, or how many steps a parameter has taken.
#pragma once

#include "kernels/norm_math.hpp"
#include "kernels/scaler.hpp"
#include "kernels/skip_count.hpp"

namespace shardwise {

// The optimizers, with the values of sw_algorithm.
enum class Algorithm : int32_t { kAdamW, kAdam, kSgd, kExternal };

// The settings of one parameter group. It has no padding, so equal settings are equal bytes.
struct Optimizer {
  Algorithm algorithm = Algorithm::kAdamW;
  int32_t nesterov = 0;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double momentum = 0;
  double dampening = 0;

  bool operator==(const Optimizer&) const = default;

  // How many values of state the optimizer keeps for each element.
  int moments() const {
    if (algorithm == Algorithm::kExternal) return 0;
    if (algorithm != Algorithm::kSgd) return 2;
    return momentum != 0 ? 1 : 0;
  }
  void validate() const;
  std::string describe() const;
};

// The limits on the gradients' norm and on each value. 0 means no limit.
struct Clipping {
  double max_norm = 0;
  double max_value = 0;

  void validate() const;
};

// What a step does with its gradients: it skips them, or multiplies them by `multiplier` and clamps
// them to `limit`.
struct ClipResult {
  // The norm of the true gradients, before clipping.
  double norm;
  // The stored gradients are the true ones times this.
  double divisor;
  float multiplier;
  float limit;
  bool overflow;
  bool skip;

  SW_HOST_DEVICE bool changes_gradients() const {
    return !skip && (multiplier != 1 || limit != HUGE_VALF);
  }
};

// The inputs of the clip factor and of the decision to skip. Each pointer is to device memory, and
// may be null.
struct ClipInputs {
  // The norm of the gradients as they are stored.
  const double* norm = nullptr;
  // The loss normalizer, such as a count of tokens, and the loss scale. The stored gradients are
  // the true ones times both.
  const double* weight = nullptr;
  const float* loss_scale = nullptr;
  Clipping clipping;
  // The scaler to advance, after `loss_scale` has been read.
  Scaler* scaler = nullptr;
  // Where to count this step, and where to keep the counts from before it.
  SkipCount* skips = nullptr;
  SkipCount* earlier_skips = nullptr;

  SW_HOST_DEVICE ClipResult compute_clip() const {
    const double scale = loss_scale != nullptr ? *loss_scale : 1;
    const double divisor = (weight != nullptr ? *weight : 1) * scale;
    const double stored = norm != nullptr ? *norm : 0;
    const bool overflow = !is_finite(stored);
    const bool skip = overflow || !is_finite(divisor) || divisor <= 0;
    if (scaler != nullptr && (overflow || !skip)) scaler->advance(overflow);
    if (skips != nullptr) {
      *earlier_skips = *skips;
      skips->note_step(skip, scale);
      skips->divisor = divisor;
      skips->overflow = overflow;
    }

    const double true_norm = overflow ? stored : skip ? 0 : stored / divisor;
    const double factor = clipping.max_norm > 0 ? clipping.max_norm / (true_norm + 1e-6) : 1;
    return {.norm = true_norm,
            .divisor = divisor,
            .multiplier = static_cast<float>((factor < 1 ? factor : 1) / divisor),
            .limit = clipping.max_value > 0 ? static_cast<float>(clipping.max_value) : HUGE_VALF,
            .overflow = overflow,
            .skip = skip};
  }
};

// What the update does to a parameter. kSkip does nothing, and kPublish only writes the copies of
// the weights.
enum class Rule : uint8_t { kSkip, kPublish, kSgd, kMomentum, kAdam };

// One step of one parameter, reduced to what the arithmetic on each element needs.
struct Coefficients {
  Rule rule;
  float multiplier;
  float limit;
  float shrink;  // Decay of the weight itself.
  float l2;      // Decay by way of the gradient.
  float step_size;
  // Each moment becomes keep * moment + take * its new term. Adam derives keep1 from take1.
  float keep1, take1;
  float keep2, take2, unbias2, eps;
  // SGD steps along this combination of the gradient and the momentum.
  float use_gradient, use_momentum;
  // With the number of a block in the flat buffers, this seeds the rounding of 8-bit state.
  uint32_t seed;
};

// Raises to an integer power by squaring, which gives the same bits on every device.
SW_HOST_DEVICE inline double whole_power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

SW_HOST_DEVICE inline Coefficients coefficients_for(const Optimizer& o, int64_t step,
                                                    const ClipResult& clip_result) {
  const auto narrow = [](double x) { return static_cast<float>(x); };
  const bool decoupled = o.algorithm == Algorithm::kAdamW;
  Coefficients c{};
  c.rule = Rule::kPublish;
  if (o.algorithm == Algorithm::kExternal) return c;
  c.multiplier = clip_result.multiplier;
  c.limit = clip_result.limit;
  c.shrink = narrow(decoupled ? 1 - o.lr * o.weight_decay : 1);
  c.l2 = narrow(decoupled ? 0 : o.weight_decay);
  if (o.algorithm == Algorithm::kSgd) {
    c.rule = o.momentum != 0 ? Rule::kMomentum : Rule::kSgd;
    c.step_size = narrow(o.lr);
    c.keep1 = narrow(o.momentum);
    c.take1 = narrow(step == 1 ? 1 : 1 - o.dampening);  // The first gradient is taken whole.
    c.use_gradient = o.nesterov ? 1 : 0;
    c.use_momentum = narrow(o.nesterov ? o.momentum : 1);
    return c;
  }
  c.rule = Rule::kAdam;
  c.step_size = narrow(o.lr / (1 - whole_power(o.beta1, step)));
  c.take1 = narrow(1 - o.beta1);
  c.keep2 = narrow(o.beta2);
  c.take2 = narrow(1 - o.beta2);
  c.unbias2 = narrow(1 / sqrt(1 - whole_power(o.beta2, step)));
  c.eps = narrow(o.eps);
  return c;
}

// Counts a step for each parameter that takes one, and works out its coefficients. Each pointer is
// to device memory.
struct Preparation {
  size_t params = 0;
  const ClipResult* clip_result = nullptr;
  const Optimizer* groups = nullptr;
  // Each parameter's group. If null, all are in group 0.
  const uint32_t* group_of = nullptr;
  // For each parameter, 0 if it has no gradient. If null, all have one.
  const double* uses = nullptr;
  int64_t* steps = nullptr;
  Coefficients* coefficients = nullptr;
  // Whether the gradients have been multiplied and clamped already.
  bool clipped = false;
  // Whether a parameter that takes no step still has its copies written.
  bool publishes_all = false;
  // For 8-bit state: each parameter's Coefficients::seed before its first step.
  const uint32_t* seeds = nullptr;

  SW_HOST_DEVICE void apply(size_t param) const {
    const Optimizer& group = groups[group_of != nullptr ? group_of[param] : 0];
    Coefficients c{};
    if (!clip_result->skip && (uses == nullptr || uses[param] != 0)) {
      c = coefficients_for(group, ++steps[param], *clip_result);
      if (seeds != nullptr)
        c.seed = seeds[param] + 0x9E3779B9U * static_cast<uint32_t>(steps[param]);
    } else if (publishes_all) {
      c.rule = Rule::kPublish;
    }
    if (clipped) {
      c.multiplier = 1;
      c.limit = HUGE_VALF;
    }
    coefficients[param] = c;
  }
};

}  // namespace shardwise
