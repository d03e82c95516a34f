// Trains the fp32 layers of a libtorch module on the host, at any ZeRO stage.
#pragma once

#include <torch/nn/module.h>

#include <optional>
#include <shardwise/shardwise.hpp>
#include <vector>

// Each child of the model is a unit. They form a chain, and share no parameters.
class Sharded {
 public:
  Sharded(sw_comm* comm, const torch::nn::Module& model, const sw_engine_options& options) {
    std::vector<sw_param> params;
    const auto named = model.named_parameters();
    for (const auto& child : model.children()) {
      units_.emplace_back();
      for (const torch::Tensor& tensor : child->parameters()) {
        units_.back().push_back({params.size(), tensor});
        TORCH_CHECK(tensor.is_same(named[params.size()].value()), "a parameter is in no child");
        sw_param param{};
        param.name = named[params.size()].key().c_str();
        param.dtype = SW_F32;
        param.ndim = static_cast<int32_t>(tensor.dim());
        param.shape = tensor.sizes().data();
        param.data = tensor.data_ptr<float>();
        param.unit = units_.size() - 1;
        params.push_back(param);
      }
    }
    engine_ = sw::make_engine(comm, params, &options);
    for (const auto& unit : units_) {
      for (const Param& param : unit) point(param.tensor, nullptr);  // Frees libtorch's copy.
    }
  }

  // libtorch has no forward hooks, so the model calls its units through this.
  template <class Layer>
  torch::Tensor call(size_t unit, Layer& layer, const torch::Tensor& input) {
    acquire(unit, SW_FORWARD);
    torch::Tensor output = layer->forward(input);
    release(unit, SW_FORWARD);
    if (output.requires_grad()) {
      output.register_hook([this, unit](const torch::Tensor&) {
        finish_unit();
        acquire(unit, SW_BACKWARD);
        in_backward_ = unit;
      });
    }
    return output;
  }

  void backward(const torch::Tensor& loss) {
    loss.backward();
    finish_unit();
    sw::check(sw_engine_backward_end(engine(), nullptr));
  }

  sw_engine* engine() const { return engine_.get(); }

 private:
  struct Param {
    size_t index;
    torch::Tensor tensor;
  };

  // Autograd has saved views of the weights, which would not follow set_data. They do follow the
  // storage.
  static void point(const torch::Tensor& tensor, void* address) {
    tensor.storage().set_data_ptr_noswap({address, torch::kCPU});
  }

  void acquire(size_t unit, sw_pass pass) {
    sw::check(sw_engine_acquire(engine(), unit, pass, nullptr, nullptr, nullptr));
    for (const Param& param : units_[unit]) {
      void* weights = nullptr;
      sw::check(sw_engine_weights(engine(), param.index, &weights));
      point(param.tensor, weights);
    }
  }

  void release(size_t unit, sw_pass pass) {
    for (const Param& param : units_[unit]) point(param.tensor, nullptr);
    sw::check(sw_engine_release(engine(), unit, pass, nullptr));
  }

  // Autograd is done with a unit once it reaches the one before.
  void finish_unit() {
    if (!in_backward_) return;
    for (const Param& param : units_[*in_backward_]) {
      torch::Tensor& grad = param.tensor.mutable_grad();
      if (!grad.defined()) continue;
      sw::check(
          sw_engine_add_grad(engine(), param.index, grad.contiguous().data_ptr(), SW_F32, nullptr));
      sw::check(sw_engine_grad_ready(engine(), param.index, nullptr));
      grad.reset();
    }
    release(*in_backward_, SW_BACKWARD);
    in_backward_.reset();
  }

  sw::Engine engine_;
  std::vector<std::vector<Param>> units_;
  std::optional<size_t> in_backward_;
};
