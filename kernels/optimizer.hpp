// The scalar side of an optimizer step. It runs on the device, so that the host need not know the
// norm, whether the step is skipped, or how many steps a parameter has taken.
#pragma once

#include "kernels/norm_math.hpp"
#include "kernels/scaler.hpp"
#include "kernels/skip_count.hpp"

namespace shardwise {

// As sw_algorithm.
enum class Algorithm : int32_t { kAdamW, kAdam, kSgd, kExternal };

// It has no padding, so equal settings are equal bytes.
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

  // The fp32 values that it keeps for each element.
  int moments() const {
    if (algorithm == Algorithm::kExternal) return 0;
    return algorithm != Algorithm::kSgd ? 2 : momentum != 0 ? 1 : 0;
  }
  void validate() const;
  std::string describe() const;
};

// 0 turns either off.
struct Clipping {
  double max_norm = 0;
  double max_value = 0;

  void validate() const;
};

// What to do with the gradients of a step.
struct ClipResult {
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

// Each pointer is to device memory, and optional.
struct ClipInputs {
  // Of the gradients as they are stored.
  const double* norm = nullptr;
  // The stored gradients are the true ones times both of these.
  const double* weight = nullptr;
  const float* loss_scale = nullptr;
  Clipping clipping;
  // Is moved on, after `loss_scale` is read.
  Scaler* scaler = nullptr;
  // Counts this step.
  SkipCount* skips = nullptr;

  SW_HOST_DEVICE ClipResult compute_clip() const {
    const double scale = loss_scale != nullptr ? *loss_scale : 1;
    const double divisor = (weight != nullptr ? *weight : 1) * scale;
    const double stored = norm != nullptr ? *norm : 0;
    const bool overflow = !is_finite(stored);
    const bool skip = overflow || !is_finite(divisor) || divisor <= 0;
    if (scaler != nullptr && (overflow || !skip)) scaler->advance(overflow);
    if (skips != nullptr) {
      skips->note_step(skip, scale);
      skips->divisor = divisor;
      skips->overflow = overflow;
    }

    const double true_norm = overflow ? stored : skip ? 0 : stored / divisor;
    const double factor = clipping.max_norm > 0 ? clipping.max_norm / (true_norm + 1e-6) : 1;
    return {true_norm,
            divisor,
            static_cast<float>((factor < 1 ? factor : 1) / divisor),
            clipping.max_value > 0 ? static_cast<float>(clipping.max_value) : HUGE_VALF,
            overflow,
            skip};
  }
};

// kPublish only writes the copies of the weights.
enum class Rule : uint8_t { kSkip, kPublish, kSgd, kMomentum, kAdam };

// One step of one parameter, reduced to what the arithmetic on each element needs.
struct Coefficients {
  Rule rule;
  float multiplier;
  float limit;
  float shrink;  // Decay of the weight itself.
  float l2;      // Decay by way of the gradient.
  float step_size;
  float keep1, take1;
  float keep2, take2, unbias2, eps;
  float use_gradient, use_momentum;
};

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
  // Null: all are in group 0.
  const uint32_t* group_of = nullptr;
  // 0 for a parameter without a gradient. Null: all have one.
  const double* uses = nullptr;
  int64_t* steps = nullptr;
  Coefficients* coefficients = nullptr;
  // The gradients have been multiplied and clamped already.
  bool clipped = false;
  // A parameter that rests is published all the same.
  bool publishes_all = false;

  SW_HOST_DEVICE void apply(size_t param) const {
    const Optimizer& group = groups[group_of != nullptr ? group_of[param] : 0];
    Coefficients c{};
    if (!clip_result->skip && (uses == nullptr || uses[param] != 0)) {
      c = coefficients_for(group, ++steps[param], *clip_result);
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
