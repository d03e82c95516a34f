// An engine's two passes over memory, reduce and update, on 50 million parameters. They take turns
// with every rank copying as many bytes in all as it reads and writes in them.
//
//     shardwise run -n 2 -- engine_bench
#include <cstdio>
#include <numeric>

#include "copy.hpp"
#include "elements.hpp"
#include "record.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

constexpr int kTurns = 11;
constexpr size_t kTensors = 50;
constexpr int64_t kEach = 1'000'000;
constexpr sw_optimizer kAdamW = SW_ADAMW_INIT;
constexpr sw_clipping kClipping{sizeof kClipping, 1, 0};

// At stage 1, where all the gradients can be written before the clock starts.
sw::Engine make_model(sw_comm* comm, sw_dtype dtype, void* weights) {
  std::vector<std::string> names(kTensors);
  std::vector<sw_param> params;
  for (size_t i = 0; i < kTensors; ++i) {
    names[i] = std::to_string(i);
    params.push_back({names[i].c_str(), dtype, 1, &kEach, weights, 0, 0, nullptr, SW_TRAINED, 0});
  }
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = 1;
  return sw::make_engine(comm, params, &options);
}

void write_gradients(sw_engine* engine, const std::vector<char>& values) {
  for (size_t i = 0; i < kTensors; ++i) {
    void* grad = nullptr;
    int add = 0;
    sw::check(sw_engine_grad_buffer(engine, i, &grad, &add, nullptr));
    std::memcpy(grad, values.data(), values.size());
  }
}

void check_first_step(sw_engine* engine, sw_comm* comm, Elements weights) {
  const int ranks = sw_comm_size(comm);
  const sw_dtype dtype = weights.dtype;
  std::vector<double> mean(kEach);
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<char> grads = random_elements(kEach, dtype, false, rank + 1);
    for (size_t i = 0; i < kEach; ++i) mean[i] += Elements{grads.data(), dtype}[i] / double(ranks);
  }
  const double norm =
      std::sqrt(kTensors * std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0));
  std::vector<float> master(kEach);
  for (const size_t param : {size_t{0}, kTensors - 1}) {
    sw::check(sw_engine_get_tensor(engine, param, "master", master.data(), 4 * kEach, 0, nullptr));
    for (size_t i = 0; i < kEach && sw_comm_rank(comm) == 0; ++i) {
      expect_near(master[i], stepped(kAdamW, weights[i], mean[i] / norm), 1e-6, "a step");
    }
  }
}

void compare(sw_comm* comm, sw_dtype dtype) {
  const int ranks = sw_comm_size(comm);
  std::vector<char> weights = random_elements(kEach, dtype, false, 0);
  const std::vector<char> grads = random_elements(kEach, dtype, false, sw_comm_rank(comm) + 1);
  const sw::Engine engine = make_model(comm, dtype, weights.data());

  // For each element of a shard: every rank's gradient and their sum; then that sum, the master
  // and two moments in and out, and every rank's weight, of which an fp32 master is one. A 16-bit
  // weight is also read, to notice a write to it.
  const size_t everywhere = ranks * width_of(dtype);
  const size_t each = everywhere + 4 + 4 + 24 + everywhere + (dtype == SW_F32 ? -4 : 2);
  const size_t traffic = each * kTensors * kEach / ranks;
  const std::array buffers = {allocate(traffic / 2), allocate(traffic / 2)};
  std::memset(buffers[0].get(), 1, traffic / 2);

  const auto time = [&](const auto& work) {
    sw::check(sw_barrier(comm, nullptr));
    return seconds_for([&] {
      work();
      sw::check(sw_barrier(comm, nullptr));
    });
  };
  std::vector<double> ours;
  std::vector<double> copies;
  for (int turn = -1; turn < kTurns; ++turn) {
    write_gradients(engine.get(), grads);
    const double step = time([&] {
      sw::check(sw_engine_backward_end(engine.get(), nullptr));
      sw::check(sw_engine_step(engine.get(), &kClipping, nullptr));
      sw::check(sw_engine_wait(engine.get(), nullptr));
    });
    const double copy = fastest_copy([&](Copy run) {
      return time([&] { run(buffers[1].get(), buffers[0].get(), traffic / 2 / 64 * 64); });
    });
    if (turn < 0) {
      check_first_step(engine.get(), comm, {weights.data(), dtype});
    } else {
      ours.push_back(step);
      copies.push_back(copy);
    }
  }
  if (sw_comm_rank(comm) != 0) return;
  std::printf("reduce + update, %s: %.1f ms, %.0f%% of a copy's speed\n", name_of(dtype),
              median(ours) * 1e3, 100 * median(copies) / median(ours));
  record("engine", {{"dtype", name_of(dtype)}, {"bytes_per_element", each}},
         {{"Shardwise", ours}, {"copy", copies}});
}

}  // namespace
}  // namespace shardwise::bench

int main() try {
  const sw::Comm comm = sw::make_comm();
  for (const sw_dtype dtype : {SW_F32, SW_BF16}) shardwise::bench::compare(comm.get(), dtype);
} catch (const std::exception& error) {
  std::fprintf(stderr, "engine_bench: %s\n", error.what());
  return 1;
}
