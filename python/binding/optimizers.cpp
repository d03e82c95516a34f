// The settings of optimizers and of the loss scale.
#include <nanobind/stl/pair.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Betas = std::pair<double, double>;
using Settings = const sw_optimizer&;

// In the order of sw_algorithm. Each is also the name of the function that makes its settings.
constexpr auto kAlgorithms = {"adamw", "adam", "sgd", "external"};

// Returns the attributes that an algorithm uses.
std::vector<const char*> fields_of(sw_algorithm algorithm) {
  if (algorithm == SW_EXTERNAL) return {"algorithm"};
  if (algorithm == SW_SGD)
    return {"algorithm", "lr", "weight_decay", "momentum", "dampening", "nesterov"};
  return {"algorithm", "lr", "weight_decay", "betas", "eps"};
}

void bind_settings(nb::module_& module) {
  nb::class_<sw_optimizer> type(module, "Optimizer", R"(
The settings of a parameter group, with the meanings that they have in `torch.optim`.

`adamw`, `adam`, `sgd` and `external` make them. An engine copies its settings, so a change here
takes effect only through `Engine.set_optimizer`.)");
  type.def_prop_ro(
      "algorithm", [](Settings s) { return kAlgorithms.begin()[s.algorithm]; },
      R"(One of "adamw", "adam", "sgd" and "external".)");
  type.def_rw("lr", &sw_optimizer::lr, "The learning rate.");
  type.def_rw("weight_decay", &sw_optimizer::weight_decay,
              "The weight decay, which only AdamW decouples from the gradient.");
  type.def_prop_rw(
      "betas", [](Settings s) { return Betas(s.beta1, s.beta2); },
      [](sw_optimizer& s, const Betas& betas) { std::tie(s.beta1, s.beta2) = betas; },
      "For AdamW and Adam, the decay rates of the first and the second moment.");
  type.def_rw("eps", &sw_optimizer::eps,
              "For AdamW and Adam, the term that is added to the denominator.");
  type.def_rw("momentum", &sw_optimizer::momentum, "For SGD, the momentum factor.");
  type.def_rw("dampening", &sw_optimizer::dampening,
              "For SGD, the share of each gradient that the momentum leaves out.");
  type.def_prop_rw(
      "nesterov", [](Settings s) { return s.nesterov != 0; },
      [](sw_optimizer& s, bool nesterov) { s.nesterov = nesterov; },
      "For SGD, whether the momentum is Nesterov's.");
  type.def("__repr__", [](nb::pointer_and_handle<sw_optimizer> self) {
    return format_fields(self.h, fields_of(self.p->algorithm));
  });
}

void def_adam(nb::module_& module, Settings usual, const char* doc) {
  const auto create = [usual](double lr, const Betas& betas, double eps, double decay) {
    sw_optimizer settings = usual;
    settings.lr = lr;
    std::tie(settings.beta1, settings.beta2) = betas;
    settings.eps = eps;
    settings.weight_decay = decay;
    return settings;
  };
  module.def(kAlgorithms.begin()[usual.algorithm], create, "lr"_a = usual.lr, nb::kw_only(),
             "betas"_a = Betas(usual.beta1, usual.beta2), "eps"_a = usual.eps,
             "weight_decay"_a = usual.weight_decay, doc);
}

sw_optimizer sgd(double lr, double momentum, double dampening, double decay, bool nesterov) {
  sw_optimizer settings = SW_SGD_INIT;
  settings.lr = lr;
  settings.momentum = momentum;
  settings.dampening = dampening;
  settings.weight_decay = decay;
  settings.nesterov = nesterov;
  return settings;
}

sw_optimizer external() { return SW_EXTERNAL_INIT; }

void create_scaler(sw_scaler* self, double initial, double growth, double backoff,
                   int64_t interval) {
  *self = {.struct_size = sizeof(sw_scaler),
           .initial = initial,
           .growth = growth,
           .backoff = backoff,
           .interval = interval};
}

void bind_scaler(nb::module_& module) {
  const sw_scaler usual = SW_SCALER_INIT;
  nb::class_<sw_scaler> type(module, "Scaler", R"(
The rule of a dynamic loss scale, for training in float16. `Engine.loss_scale` has the scale itself.

Args:
    initial: The scale of the first step.
    growth: The factor for the scale after `interval` steps in a row without an overflow.
    backoff: The factor for the scale after a step with an infinite or NaN gradient.
    interval: The number of steps after which the scale grows.)");
  type.def("__init__", create_scaler, "initial"_a = usual.initial, nb::kw_only(),
           "growth"_a = usual.growth, "backoff"_a = usual.backoff, "interval"_a = usual.interval);
  type.def_ro("initial", &sw_scaler::initial, "The scale of the first step.");
  type.def_ro("growth", &sw_scaler::growth, "The factor by which the scale grows.");
  type.def_ro("backoff", &sw_scaler::backoff, "The factor for the scale after an overflow.");
  type.def_ro("interval", &sw_scaler::interval, "The number of steps after which the scale grows.");
  def_repr(type, {"initial", "growth", "backoff", "interval"});
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  bind_settings(module);
  def_adam(module, SW_ADAMW_INIT, R"(
Makes the settings of AdamW, which updates as `torch.optim.AdamW` does.

Args:
    lr: The learning rate.
    betas: The decay rates of the first and the second moment.
    eps: The term that is added to the denominator.
    weight_decay: Each step multiplies the weights by `1 - lr * weight_decay`.

Returns:
    The settings, for an engine's `groups` or for `update`.)");
  def_adam(module, SW_ADAM_INIT, R"(
Makes the settings of Adam, which updates as `torch.optim.Adam` does.

Args:
    lr: The learning rate.
    betas: The decay rates of the first and the second moment.
    eps: The term that is added to the denominator.
    weight_decay: The multiple of the weights that is added to the gradient.

Returns:
    The settings, for an engine's `groups` or for `update`.)");
  module.def("sgd", sgd, "lr"_a = 1e-3, nb::kw_only(), "momentum"_a = 0.0, "dampening"_a = 0.0,
             "weight_decay"_a = 0.0, "nesterov"_a = false, R"(
Makes the settings of stochastic gradient descent, which updates as `torch.optim.SGD` does.

Args:
    lr: The learning rate.
    momentum: The momentum factor. With 0 there is no optimizer state.
    dampening: The share of each gradient that the momentum leaves out.
    weight_decay: The multiple of the weights that is added to the gradient.
    nesterov: Uses Nesterov's momentum.

Returns:
    The settings, for an engine's `groups` or for `update`.)");
  module.def("external", external, R"(
Makes the settings of a group that you step yourself, as `Engine.clip` describes.

Returns:
    The settings, for an engine's `groups`.)");
  bind_scaler(module);
}

}  // namespace shardwise::python
