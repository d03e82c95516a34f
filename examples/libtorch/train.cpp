// shardwise run -n 2 -- train_libtorch [STAGE]
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <cstdio>
#include <string>

#include "sharded.hpp"

struct Net : torch::nn::Module {
  torch::Tensor forward(Sharded& sharded, torch::Tensor x) {
    x = sharded.call(0, first, x).tanh();
    x = sharded.call(1, middle, x).tanh();
    return sharded.call(2, last, x);
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(8, 64));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(64, 64));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(64, 1));
};

int main(int argc, char** argv) try {
  const sw::Comm comm = sw::make_comm();
  const int rank = sw_comm_rank(comm.get());
  torch::manual_seed(rank);  // Each rank has its own data. The weights are rank 0's.
  Net net;

  sw_optimizer adamw = SW_ADAMW_INIT;
  adamw.lr = 0.01;
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = argc > 1 ? std::stoi(argv[1]) : 3;
  options.groups = &adamw;
  options.group_count = 1;
  Sharded sharded(comm.get(), net, options);

  sw_clipping clipping = SW_CLIPPING_INIT;
  clipping.max_norm = 1.0;
  for (int step = 0; step < 30; ++step) {
    const torch::Tensor x = torch::randn({32, 8});
    const torch::Tensor loss = torch::mse_loss(net.forward(sharded, x), x.sum(1, true));
    sharded.backward(loss);
    sw::check(sw_engine_step(sharded.engine(), &clipping, nullptr));
    if (rank == 0) std::printf("step %d loss %.6f\n", step, loss.item<float>());
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
