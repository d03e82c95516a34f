// torch.optim's algorithms and clipping, in fp64 on one process, from PyTorch's documentation.
#pragma once

#include <algorithm>
#include <cmath>

#include "tests/support/numbers.hpp"

namespace shardwise::test {

struct ReferenceTensor {
  explicit ReferenceTensor(Values initial)
      : weights(std::move(initial)), moment1(weights.size()), moment2(weights.size()) {}

  void step(const sw_optimizer& o, const Values& gradient);

  Values weights;
  Values moment1;
  Values moment2;
  int steps = 0;
};

// Returns the norm before clipping.
inline double reference_clip(std::vector<Values>& gradients, const sw_clipping& clipping,
                             double p) {
  const double norm = p_norm(join(gradients), p);
  const double limit = clipping.max_value > 0 ? clipping.max_value : HUGE_VAL;
  const double factor =
      clipping.max_norm > 0 ? std::min(1.0, clipping.max_norm / (norm + 1e-6)) : 1;
  for (Values& gradient : gradients) {
    for (double& g : gradient) g = std::clamp(g * factor, -limit, limit);
  }
  return norm;
}

inline sw_optimizer adamw(double lr, double weight_decay) {
  sw_optimizer optimizer = SW_ADAMW_INIT;
  optimizer.lr = lr;
  optimizer.weight_decay = weight_decay;
  return optimizer;
}

inline sw_optimizer adam(double lr, double weight_decay) {
  sw_optimizer optimizer = adamw(lr, weight_decay);
  optimizer.algorithm = SW_ADAM;
  return optimizer;
}

inline sw_optimizer sgd(double lr, double weight_decay = 0, double momentum = 0,
                        double dampening = 0, bool nesterov = false) {
  return {sizeof(sw_optimizer), SW_SGD, nesterov, lr, weight_decay, 0, 0, 0, momentum, dampening};
}

inline sw_clipping clipping(double max_norm, double max_value = 0) {
  return {sizeof(sw_clipping), max_norm, max_value};
}

}  // namespace shardwise::test
