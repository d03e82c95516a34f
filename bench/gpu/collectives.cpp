// shardwise run -n GPUS -- gpu_collective_bench
// The p2p collectives on fp32 beside NCCL's, and an engine's reduce and update over each transport.
#include <dlfcn.h>
#include <nccl.h>

#include "support.hpp"

namespace shardwise::bench {
namespace {

void nccl_ok(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
}

// The engines that are made next have that transport too.
sw::Comm connect(const char* transport) {
  setenv("SHARDWISE_TRANSPORT", transport, 1);
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.device = SW_DEVICE_CUDA;
  sw::Comm comm = sw::make_comm(&options);
  ok(cudaSetDevice(sw_comm_device_index(comm.get())));
  return comm;
}

ncclComm_t connect_nccl(sw_comm* comm) {
  ncclUniqueId id{};
  if (sw_comm_rank(comm) == 0) nccl_ok(ncclGetUniqueId(&id));
  sw::check(sw_broadcast(&id, &id, sizeof id, SW_U8, 0, sw::make_comm().get(), nullptr));
  ncclComm_t nccl = nullptr;
  nccl_ok(ncclCommInitRank(&nccl, sw_comm_size(comm), id, sw_comm_rank(comm)));
  return nccl;
}

// Null before NCCL 2.27, and where the machine has no windows.
void* allocate_window(ncclComm_t nccl, size_t bytes) {
  constexpr int kSymmetric = 1;
  using Register = ncclResult_t (*)(ncclComm_t, void*, size_t, void**, int);
  const auto enroll = reinterpret_cast<Register>(dlsym(RTLD_DEFAULT, "ncclCommWindowRegister"));
  void* data = nullptr;
  void* window = nullptr;
  if (enroll == nullptr) return nullptr;
  nccl_ok(ncclMemAlloc(&data, bytes));
  return enroll(nccl, data, bytes, &window, kSymmetric) == ncclSuccess && window != nullptr
             ? data
             : nullptr;
}

enum Kind { kAllReduce, kReduceScatter, kAllGather };
constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather"};

// `memory` has the input, and after `whole` elements the output.
struct Call {
  Kind kind;
  size_t whole;
  int ranks;

  size_t count() const { return kind == kAllReduce ? whole : whole / ranks; }
  float* output(void* memory) const { return static_cast<float*>(memory) + whole; }

  void run(sw_comm* comm, void* in) const {
    sw::check(kind == kAllGather ? sw_all_gather(in, output(in), count(), SW_F32, comm, nullptr)
                                 : (kind == kAllReduce ? sw_all_reduce : sw_reduce_scatter)(
                                       in, output(in), count(), SW_F32, SW_OP_SUM, comm, nullptr));
  }
  void run(ncclComm_t nccl, void* in) const {
    nccl_ok(kind == kAllGather ? ncclAllGather(in, output(in), count(), ncclFloat, nccl, nullptr)
                               : (kind == kAllReduce ? ncclAllReduce : ncclReduceScatter)(
                                     in, output(in), count(), ncclFloat, ncclSum, nccl, nullptr));
  }
  std::vector<float> result(void* memory) const {
    std::vector<float> values(kind == kReduceScatter ? count() : whole);
    copy_now(values.data(), output(memory), values.size() * sizeof(float));
    return values;
  }
};

void race_collectives(const Effort& effort, sw_comm* comm) {
  const int ranks = sw_comm_size(comm);
  const std::vector<size_t> sizes =
      effort.is_tiny ? std::vector<size_t>{4} : std::vector<size_t>{4, 256, 4096, 32768};
  const size_t most = ranks * sizes.back() << 8;
  ncclComm_t nccl = connect_nccl(comm);
  const std::array plain = {allocate_on_gpu(8 * most), allocate_on_gpu(8 * most)};
  std::vector<void*> memory = {plain[0].get(), plain[1].get(), nullptr};
  sw::check(sw_comm_alloc(comm, 8 * most, &memory[2]));
  if (void* window = allocate_window(nccl, 8 * most)) memory.push_back(window);

  // Whole numbers, whose sum does not depend on its order.
  std::vector<float> input(most);
  std::minstd_rand random(sw_comm_rank(comm) + 1);
  for (float& x : input) x = static_cast<float>(random() % 4096);
  for (const Kind kind : {kAllReduce, kReduceScatter, kAllGather}) {
    for (const size_t kibibytes : sizes) {
      const Call call{kind, ranks * kibibytes << 8, ranks};
      std::vector<std::function<void()>> rivals;
      for (size_t k = 0; k < memory.size(); ++k) {
        copy_now(memory[k], input.data(), call.whole * sizeof(float));
        rivals.emplace_back(
            [&, k] { k % 2 == 0 ? call.run(comm, memory[k]) : call.run(nccl, memory[k]); });
      }
      const std::vector<double> times = effort.race(rivals);
      sw::check(sw_comm_wait(comm));
      for (void* each : memory) {
        if (call.result(each) != call.result(memory[1]))
          throw std::runtime_error("the results differ");
      }
      if (sw_comm_rank(comm) != 0) continue;
      const std::string work =
          std::string(kNames[kind]) + " " + std::to_string(ranks * kibibytes) + " KiB";
      print_row(work, times[0], "NCCL", times[1], 0);
      print_row(work + ", sw_comm_alloc", times[2], times.size() > 3 ? "NCCL, window" : "NCCL",
                times[times.size() > 3 ? 3 : 1], 0);
    }
  }
  nccl_ok(ncclCommDestroy(nccl));
}

// At stage 1, whose buffers keep the random bf16 gradients of the first step.
std::function<void()> reduce_and_update(const Effort& effort, const char* transport) {
  const std::vector<size_t> counts = effort.counts();
  const std::vector<int64_t> shapes(counts.begin(), counts.end());
  std::vector<std::string> names(counts.size());
  std::vector<sw_param> params;
  for (size_t i = 0; i < counts.size(); ++i) {
    names[i] = std::to_string(i);
    params.push_back(
        {names[i].c_str(), SW_BF16, 1, &shapes[i], nullptr, 0, 0, nullptr, SW_TRAINED, 0});
  }
  sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
  options.stage = 1;
  const std::shared_ptr<sw_engine> engine =
      sw::make_engine(connect(transport).get(), params, &options);
  const std::shared_ptr<char> gradient =
      kGpu.random(*std::max_element(counts.begin(), counts.end()), SW_BF16, false, 0);
  const auto step = [engine, size = counts.size()](const void* values) {
    for (size_t i = size; i-- > 0;) {
      void* buffer = nullptr;
      int add = 0;
      sw::check(values != nullptr ? sw_engine_add_grad(engine.get(), i, values, SW_BF16, nullptr)
                                  : sw_engine_grad_buffer(engine.get(), i, &buffer, &add, nullptr));
      sw::check(sw_engine_grad_ready(engine.get(), i, nullptr));
    }
    const sw_clipping clipping{sizeof clipping, 1, 0};
    sw::check(sw_engine_backward_end(engine.get(), nullptr));
    sw::check(sw_engine_step(engine.get(), &clipping, nullptr));
  };
  step(gradient.get());
  sw::check(sw_engine_wait(engine.get(), nullptr));
  return [step] { step(nullptr); };
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) try {
  using namespace shardwise::bench;
  const Effort effort(argc, argv);
  const sw::Comm comm = connect("p2p");
  const auto times =
      effort.race({reduce_and_update(effort, "p2p"), reduce_and_update(effort, "nccl")});
  if (sw_comm_rank(comm.get()) == 0)
    print_row("reduce + update", times[0], "over NCCL", times[1], 1);
  race_collectives(effort, comm.get());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
