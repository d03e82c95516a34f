// Checks and describes the settings of the optimizers and of clipping.
#include "kernels/optimizer.hpp"

namespace shardwise {
namespace {

void check_amount(const char* name, double value) {
  require(value >= 0 && is_finite(value), name, " must be finite and at least 0, but is ", value);
}

void check_beta(const char* name, double value) {
  require(value >= 0 && value < 1, name, " must be at least 0 and below 1, but is ", value);
}

}  // namespace

void Optimizer::validate() const {
  if (algorithm == Algorithm::kExternal) return;
  check_amount("lr", lr);
  check_amount("weight_decay", weight_decay);
  if (algorithm == Algorithm::kSgd) {
    check_amount("momentum", momentum);
    check_amount("dampening", dampening);
    require(!nesterov || (momentum > 0 && dampening == 0),
            "nesterov needs a momentum above 0 and no dampening");
    return;
  }
  check_beta("beta1", beta1);
  check_beta("beta2", beta2);
  check_amount("eps", eps);
  require(!nesterov && momentum == 0 && dampening == 0,
          "momentum, dampening and nesterov are for SGD; Adam has beta1 instead");
}

std::string Optimizer::describe() const {
  if (algorithm == Algorithm::kExternal) return "SW_EXTERNAL";
  const std::string common = cat("(lr ", lr, ", weight_decay ", weight_decay);
  if (algorithm == Algorithm::kSgd) {
    return cat("SGD", common, ", momentum ", momentum, ", dampening ", dampening,
               nesterov ? ", nesterov)" : ")");
  }
  return cat(algorithm == Algorithm::kAdamW ? "AdamW" : "Adam", common, ", betas ", beta1, " ",
             beta2, ", eps ", eps, ")");
}

void Clipping::validate() const {
  require(max_norm >= 0, "max_norm must be at least 0, but is ", max_norm);
  require(max_value >= 0, "max_value must be at least 0, but is ", max_value);
}

}  // namespace shardwise
