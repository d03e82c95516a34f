#include "tests/support/reference.hpp"

namespace shardwise::test {

void ReferenceTensor::step(const sw_optimizer& o, const Values& gradient) {
  ++steps;
  const double correction1 = 1 - std::pow(o.beta1, steps);
  const double correction2 = 1 - std::pow(o.beta2, steps);
  for (size_t i = 0; i < weights.size(); ++i) {
    double& w = weights[i];
    double& m = moment1[i];
    double& v = moment2[i];
    double g = gradient[i];
    if (o.algorithm == SW_ADAMW) {
      w -= o.lr * o.weight_decay * w;
    } else {
      g += o.weight_decay * w;
    }
    if (o.algorithm != SW_SGD) {
      m = o.beta1 * m + (1 - o.beta1) * g;
      v = o.beta2 * v + (1 - o.beta2) * g * g;
      g = m / correction1 / (std::sqrt(v / correction2) + o.eps);
    } else if (o.momentum != 0) {
      m = steps == 1 ? g : o.momentum * m + (1 - o.dampening) * g;
      g = o.nesterov != 0 ? g + o.momentum * m : m;
    }
    w -= o.lr * g;
  }
}

}  // namespace shardwise::test
