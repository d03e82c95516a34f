// Each local kernel on the tensors of GPT-2 small, beside a device copy that moves as many bytes in
// all, and the norm beside CUB's on one flat array.
#include <cub/device/device_reduce.cuh>

#include "../timed_update.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

void race_copies(const Effort& effort) {
  const size_t room = 16 * Workspace(kGpu, effort.counts()).elements;
  const std::array buffers = {allocate_on_gpu(room), allocate_on_gpu(room)};
  for (const auto& [name, setup] : kernel_cases()) {
    for (const sw_dtype dtype : kTypes) {
      Workspace workspace(kGpu, effort.counts());
      const Kernel kernel = setup(workspace, dtype);
      const size_t bytes = kernel.traffic(workspace.elements) / 2;
      const auto copy = [&] {
        ok(cudaMemcpyAsync(buffers[0].get(), buffers[1].get(), bytes, cudaMemcpyDeviceToDevice));
      };
      const auto times = effort.race({[&] { sw::check(kernel.run()); }, copy});
      print_row(name + "/" + name_of(dtype), times[0], "device copy", times[1],
                kernel.tolerance > 0 ? 0.7 : 0.9);
    }
  }
}

void race_state_bits(const Effort& effort) {
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.device = SW_DEVICE_CUDA;
  const sw::Comm comm = sw::make_comm(&options);
  for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
    const auto times = race_updates(comm.get(), kGpu, effort.counts(), dtype, effort.turns());
    print_row(std::string("update with 8-bit state/") + name_of(dtype), median(times[0]),
              "fp32 state", median(times[1]), 1.3);
  }
}

struct Square {
  __host__ __device__ double operator()(float x) const { return double{x} * x; }
};
struct Add {
  __host__ __device__ double operator()(double a, double b) const { return a + b; }
};

void race_cub(const Effort& effort) {
  Workspace w(kGpu, effort.counts());
  const Tensors tensors = w.tensors(SW_F32);
  sw_tensor_list* list = tensors.list;
  const auto* flat = reinterpret_cast<const float*>(tensors.data);
  size_t bytes = 0;
  const auto reduce = [&](void* scratch) {
    ok(cub::DeviceReduce::TransformReduce(scratch, bytes, flat, w.norm, w.elements, Add{}, Square{},
                                          0.0));
  };
  reduce(nullptr);
  const std::shared_ptr<char> scratch = allocate_on_gpu(bytes);
  const std::vector<std::function<void()>> rivals = {
      [&] { sw::check(sw_norm(list, 2, w.norm, nullptr, nullptr)); },
      [&] { reduce(scratch.get()); }};
  std::array<double, 2> results{};
  for (size_t k = 0; k < 2; ++k) {
    rivals[k]();
    copy_now(&results[k], w.norm, sizeof(double));
  }
  if (!(std::abs(results[0] * results[0] / results[1] - 1) < 1e-9))
    throw std::runtime_error("the norms differ");
  const auto times = effort.race(rivals);
  print_row("norm_2/f32", times[0], "CUB", times[1], 0);
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) try {
  using namespace shardwise::bench;
  const Effort effort(argc, argv);
  race_cub(effort);
  race_copies(effort);
  race_state_bits(effort);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
