// The engine's three kernels at the sizes that it launches them, beside device copies of as many
// bytes. One rank whose buckets are an eighth of 25 MiB makes the launches of one rank of eight.
// The argument "profile" takes one step and times nothing, for ncu, which waits for each kernel.
#include <future>

#include "support.hpp"

namespace shardwise::bench {
namespace {

constexpr size_t kBucketBytes = 25 << 20;

// The seconds that the GPU takes for what `queue` puts on the null stream. The stream is held up
// until all of it is queued, since the host takes about as long for a launch as the GPU does.
double gpu_seconds(const std::function<void()>& queue) {
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  ok(cudaEventCreate(&start));
  ok(cudaEventCreate(&end));
  std::promise<void> is_queued;
  const auto wait = [](void* future) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(future))->wait();
  };
  ok(cudaLaunchHostFunc(nullptr, wait, new std::future(is_queued.get_future())));
  ok(cudaEventRecord(start));
  queue();
  ok(cudaEventRecord(end));
  is_queued.set_value();
  ok(cudaDeviceSynchronize());

  float milliseconds = 0;
  ok(cudaEventElapsedTime(&milliseconds, start, end));
  ok(cudaEventDestroy(start));
  ok(cudaEventDestroy(end));
  return milliseconds / 1e3;
}

enum Phase { kConvert, kReduce, kUpdate, kPhases };
constexpr std::array kPhaseNames = {"copy gradients", "reduce", "update"};
using PhaseTimes = std::array<double, kPhases>;
using Timer = std::function<double(const std::function<void()>&)>;

// bf16 parameters with AdamW, each a bucket of its own. Stage 1 keeps every bucket's gradients, so
// that the phases can run one after another.
class Buckets {
 public:
  // What a phase reads and writes for each element.
  static constexpr std::array<size_t, kPhases> kBytes = {2 + 2, 2 + 4, 4 + 3 * 8 + 2 + 2};

  Buckets(sw_comm* comm, size_t buckets, size_t elements)
      : buckets_(buckets),
        elements_(elements),
        gradients_(kGpu.random(buckets * elements, SW_BF16, false, 0)) {
    const auto shape = static_cast<int64_t>(elements);
    std::vector<std::string> names(buckets);
    std::vector<sw_param> params;
    for (size_t i = 0; i < buckets; ++i) {
      names[i] = std::to_string(i);
      params.push_back(
          {names[i].c_str(), SW_BF16, 1, &shape, nullptr, 0, 0, nullptr, SW_TRAINED, 0});
    }
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = 1;
    options.bucket_bytes = 2 * elements;
    engine_ = sw::make_engine(comm, params, &options);
  }

  PhaseTimes step(const Timer& timer) const {
    sw_engine* engine = engine_.get();
    const auto time = [&](const std::function<void()>& queue) {
      return timer([&] {
        queue();
        sw::check(sw_engine_join(engine, nullptr));
      });
    };
    PhaseTimes times{};
    times[kConvert] = time([&] {
      for (size_t i = buckets_; i-- > 0;) {
        const sw_gradient gradient{i, gradients_.get() + 2 * i * elements_, SW_BF16, 0};
        sw::check(sw_engine_add_grads(engine, &gradient, 1, sizeof gradient, nullptr));
      }
    });
    times[kReduce] = time([&] {
      for (size_t i = buckets_; i-- > 0;) sw::check(sw_engine_grad_ready(engine, i, nullptr));
    });
    sw::check(sw_engine_backward_end(engine, nullptr));
    sw::check(sw_engine_norm(engine, nullptr, nullptr));
    const sw_clipping clipping{sizeof clipping, 1, 0};
    times[kUpdate] = time([&] { sw::check(sw_engine_update(engine, &clipping, nullptr)); });
    sw::check(sw_engine_wait(engine, nullptr));
    return times;
  }

 private:
  size_t buckets_;
  size_t elements_;
  std::shared_ptr<char> gradients_;
  sw::Engine engine_;
};

// Each launch and each copy has memory of its own, and together they are several times the cache.
void race_phases(const Effort& effort, sw_comm* comm, int ranks, bool is_profiled) {
  const size_t buckets = effort.is_tiny ? 2 : 32;
  const size_t elements = (effort.is_tiny ? 1 << 16 : kBucketBytes) / 2 / ranks;
  const Buckets model(comm, buckets, elements);
  const size_t room = Buckets::kBytes[kUpdate] / 2 * elements;
  const std::array copied = {allocate_on_gpu(buckets * room), allocate_on_gpu(buckets * room)};
  const auto copy = [&](size_t bytes) {
    for (size_t at = 0; at < buckets * room; at += room) {
      ok(cudaMemcpyAsync(copied[0].get() + at, copied[1].get() + at, bytes, cudaMemcpyDefault));
    }
  };

  // The first step waits for the GPU, so its stream must not be held up.
  model.step(seconds_for<std::function<void()>>);
  if (is_profiled) return;
  copy(room);
  std::array<std::vector<double>, kPhases> ours;
  std::array<std::vector<double>, kPhases> theirs;
  for (int turn = 0; turn < effort.turns(); ++turn) {
    const PhaseTimes times = model.step(gpu_seconds);
    for (size_t phase = 0; phase < kPhases; ++phase) {
      ours[phase].push_back(times[phase]);
      theirs[phase].push_back(gpu_seconds([&] { copy(Buckets::kBytes[phase] / 2 * elements); }));
    }
  }
  const std::string size = ranks == 1 ? "a bucket" : "1/" + std::to_string(ranks) + " of a bucket";
  const auto launches = static_cast<double>(buckets);
  for (size_t phase = 0; phase < kPhases; ++phase) {
    if (phase == kConvert && ranks > 1) continue;  // Gradients are copied before they are sharded.
    print_row(std::string(kPhaseNames[phase]) + ", " + size, median(ours[phase]) / launches,
              "device copy", median(theirs[phase]) / launches, 0.9);
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) try {
  using namespace shardwise::bench;
  const Effort effort(argc, argv);
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.device = SW_DEVICE_CUDA;
  const sw::Comm comm = sw::make_comm(&options);
  const bool is_profiled = argc > 1 && argv[1] == std::string("profile");
  for (const int ranks : {1, 8}) race_phases(effort, comm.get(), ranks, is_profiled);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
