// What the kernels ask of memory, and the engine of the host, by the simulator's report.
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "bench/gpt2.hpp"
#include "tests/gpu/support.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {
namespace {

using Lines = std::vector<nlohmann::json>;

// It must be made before CUDA is used.
class Report {
 public:
  Report()
      : file_(memfd_create("report", 0)),
        path_("/proc/self/fd/" + std::to_string(file_.get())),
        lines_(path_) {
    setenv("GPUSIM_REPORT", path_.c_str(), 1);
  }

  // Since the last call.
  Lines news() {
    Lines lines;
    for (std::string line; std::getline(lines_, line);)
      lines.push_back(nlohmann::json::parse(line));
    lines_.clear();
    return lines;
  }

 private:
  Descriptor file_;
  std::string path_;
  std::ifstream lines_;
};

void expect_traffic(const Lines& lines, const std::string& kernel, size_t needed) {
  double moved = 0;
  double wide = 0;
  for (const nlohmann::json& line : lines) {
    if (line.value("kernel", "").find(kernel) == std::string::npos) continue;
    const double bytes =
        line["global_bytes_read"].get<double>() + line["global_bytes_written"].get<double>();
    moved += bytes;
    wide += bytes * line["share_16_byte"].get<double>();
  }
  EXPECT_GE(moved, needed) << kernel;
  EXPECT_LE(moved, 1.02 * static_cast<double>(needed)) << kernel;
  EXPECT_GE(wide, 0.95 * moved) << kernel;
}

// One layer has every shape but that of the token embedding. GPT2_LAYERS=12 has that too.
std::vector<size_t> counts() {
  const char* asked = std::getenv("GPT2_LAYERS");
  return asked != nullptr ? bench::gpt2_counts(std::stoi(asked)) : bench::gpt2_counts(1, 0);
}

size_t total_of(const std::vector<size_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), size_t{0});
}

std::shared_ptr<char> zeros(size_t bytes) {
  void* data = nullptr;
  ok(cudaMalloc(&data, bytes));
  ok(cudaMemset(data, 0, bytes));
  ok(cudaDeviceSynchronize());
  return {static_cast<char*>(data), cudaFree};
}

class Traffic : public OnEachDevice {
 protected:
  void SetUp() override {
    if (!is_simulated()) GTEST_SKIP() << "it needs the simulator's report";
  }
};
RUN_ON_GPUS(Traffic);

TEST_P(Traffic, OfEachLocalKernelIsWhatItMustBe) {
  run_ranks({device(), 1}, [](const Rank& /*rank*/) {
    Report report;
    const sw::Context context = make_context(device());
    const size_t n = total_of(counts());
    std::vector<std::shared_ptr<char>> memory;
    std::vector<sw::TensorList> lists;
    const auto list = [&](sw_dtype dtype) {
      std::vector<sw_tensor> tensors;
      for (const size_t count : counts()) {
        tensors.push_back(
            {memory.emplace_back(zeros(count * width_of(dtype))).get(), count, dtype, 0});
      }
      return lists.emplace_back(sw::make_tensor_list(context.get(), tensors)).get();
    };
    const auto expect = [&](sw_status status, const char* kernel, size_t bytes_each) {
      sw::check(status);
      ok(cudaDeviceSynchronize());
      expect_traffic(report.news(), kernel, bytes_each * n);
    };
    const Array norm(device(), SW_F64, {4});
    const Array steps(device(), SW_I64, Values(counts().size()));
    const std::shared_ptr<char> flat = zeros(4 * n);
    const sw_update_args args{sizeof args,           list(SW_F32),        list(SW_BF16),
                              list(SW_F32),          list(SW_F32),        list(SW_BF16),
                              steps.data<int64_t>(), norm.data<double>(), nullptr};
    const sw_optimizer optimizer = SW_ADAMW_INIT;
    const sw_clipping clip = clipping(1);

    expect(sw_flatten(args.grads, flat.get(), SW_BF16, 1, 0, nullptr), "flatten_kernel", 2 + 2);
    expect(sw_flatten(args.grads, flat.get(), SW_F32, 0.5, 1, nullptr), "flatten_kernel",
           2 + 4 + 4);
    expect(sw_unflatten(args.grads, flat.get(), SW_F32, 1, 0, nullptr), "reduce_kernel", 4 + 2);
    expect(sw_clip_by_norm(args.grads, norm.data<double>(), 1, nullptr), "clip_kernel", 2 + 2);
    expect(sw_update(&args, &optimizer, &clip, nullptr), "update_kernel", 3 * 8 + 2 + 2);
    expect(sw_norm(args.grads, 2, norm.data<double>(), nullptr, nullptr), "measure_kernel", 2);
  });
}

// bf16 tensors with AdamW.
class Model {
 public:
  Model(sw_comm* comm, int stage, const std::vector<size_t>& counts, size_t per_unit)
      : stream(SW_DEVICE_CUDA), shapes_(counts.begin(), counts.end()), names_(counts.size()) {
    for (size_t i = 0; i < counts.size(); ++i) {
      names_[i] = std::to_string(i);
      params_.push_back({names_[i].c_str(), SW_BF16, 1, &shapes_[i], nullptr, 0, i / per_unit,
                         nullptr, SW_TRAINED, 0});
    }
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = stage;
    engine_ = sw::make_engine(comm, params_, &options);
  }

  // Without `gradient`, it stands for a program whose own kernels fill the engine's buffers.
  void queue_step(const void* gradient = nullptr) const {
    for (size_t unit = params_.back().unit + 1; unit-- > 0;) {
      sw::check(sw_engine_acquire(engine(), unit, SW_BACKWARD, nullptr, nullptr, stream));
      for (size_t i = params_.size(); i-- > 0;) {
        if (params_[i].unit != unit) continue;
        void* buffer = nullptr;
        int add = 0;
        sw::check(gradient != nullptr ? sw_engine_add_grad(engine(), i, gradient, SW_BF16, stream)
                                      : sw_engine_grad_buffer(engine(), i, &buffer, &add, stream));
        sw::check(sw_engine_grad_ready(engine(), i, stream));
      }
      sw::check(sw_engine_release(engine(), unit, SW_BACKWARD, stream));
    }
    const sw_clipping clip = clipping(1);
    sw::check(sw_engine_backward_end(engine(), stream));
    sw::check(sw_engine_step(engine(), &clip, stream));
  }
  void wait() const { sw::check(sw_engine_wait(engine(), nullptr)); }
  sw_engine* engine() const { return engine_.get(); }

  TestStream stream;

 private:
  std::vector<int64_t> shapes_;
  std::vector<std::string> names_;
  std::vector<sw_param> params_;
  sw::Engine engine_;
};

TEST_P(Traffic, OfAStepAndOfCollectivesOverP2pIsWhatItMustBe) {
  run_ranks({device()}, [](const Rank& rank) {
    Report report;
    setenv("SHARDWISE_TRANSPORT", "p2p", 1);
    const sw::Comm comm = rank.connect();
    const size_t n = total_of(counts());
    const Model model(comm.get(), 2, counts(), 12);
    void* data = nullptr;
    sw::check(sw_comm_alloc(comm.get(), 2 * n, &data));
    report.news();
    model.queue_step(data);
    model.wait();
    const Lines step = report.news();
    expect_traffic(step, "convert_kernel", n * (2 + 2));
    expect_traffic(step, "reduce_kernel", n / 2 * (2 * 2 + 4));
    expect_traffic(step, "update_kernel", n / 2 * (3 * 8 + 4 + 2 * 2));

    const auto expect = [&](sw_status status, size_t bytes_each) {
      sw::check(status);
      sw::check(sw_comm_wait(comm.get()));
      expect_traffic(report.news(), "collective_kernel", n / 2 * bytes_each);
    };
    void* own = static_cast<char*>(data) + rank.rank * n;
    expect(sw_reduce_scatter(data, own, n / 2, SW_BF16, SW_OP_SUM, comm.get(), nullptr), 2 * 2 + 2);
    expect(sw_all_gather(own, data, n / 2, SW_BF16, comm.get(), nullptr), 2 + 2);
    expect(sw_all_reduce(data, data, n, SW_BF16, SW_OP_SUM, comm.get(), nullptr), 6 + 4);
  });
}

TEST_P(Traffic, OfTheRemainingKernelsIsWhatItMustBe) {
  run_ranks({device()}, [](const Rank& rank) {
    Report report;
    setenv("SHARDWISE_TRANSPORT", "nccl", 1);
    const sw::Comm nccl = rank.connect();
    setenv("SHARDWISE_TRANSPORT", "p2p", 1);
    const sw::Comm p2p = rank.connect();
    const size_t n = counts().at(4);
    void* data = nullptr;
    sw::check(sw_comm_alloc(p2p.get(), 4 * n, &data));
    void* second = static_cast<char*>(data) + 2 * n;
    const Model model(p2p.get(), 3, {2 * n}, 1);
    const int other = 1 - rank.rank;
    report.news();

    sw::check(sw_all_reduce(data, data, 2 * n, SW_BF16, SW_OP_SUM, nccl.get(), nullptr));
    sw::check(sw_send_recv(data, n, other, second, n, other, SW_BF16, p2p.get(), nullptr));
    sw::check(sw_engine_gather_begin(model.engine(), 0, 1, nullptr));
    sw::check(sw_engine_gather_end(model.engine(), nullptr));
    ok(cudaDeviceSynchronize());
    const Lines lines = report.news();
    expect_traffic(lines, "combine_kernel", n * (2 * 2 + 2));
    expect_traffic(lines, "exchange_kernel", n * (2 + 2));
    expect_traffic(lines, "reconcile_kernel", n * (2 + 4 + 4));
  });
}

size_t count_of(const Lines& lines, const char* type) {
  return std::count_if(lines.begin(), lines.end(),
                       [&](const auto& line) { return line["type"] == type; });
}

// The stream is shut while the step is queued, so a host that waited, even by polling, would hang.
TEST_P(Traffic, OfASteadyStepHasNoWaitOrAllocationAndLaunchesByUnit) {
  run_ranks({device()}, [](const Rank& rank) {
    Report report;
    const sw::Comm comm = rank.connect();
    const auto launches = [&](int stage, size_t units, size_t per_unit) {
      const Model model(comm.get(), stage, std::vector<size_t>(units * per_unit, 768), per_unit);
      model.queue_step();
      model.wait();
      report.news();
      std::promise<void> gate;
      const auto wait = [](void* promise) {
        static_cast<std::promise<void>*>(promise)->get_future().get();
      };
      ok(cudaLaunchHostFunc(native(model.stream), wait, &gate));
      model.queue_step();
      gate.set_value();
      model.wait();
      const Lines lines = report.news();
      EXPECT_EQ(count_of(lines, "sync") + count_of(lines, "malloc"), 0) << "at stage " << stage;
      return count_of(lines, "launch") + count_of(lines, "memcpy") + count_of(lines, "nccl");
    };
    for (const int stage : {0, 1, 2, 3}) {
      const size_t few = launches(stage, 3, 1);
      EXPECT_EQ(launches(stage, 3, 12), few) << "at stage " << stage;
      if (stage == 3) {
        EXPECT_GT(launches(stage, 6, 1), few);
      }
    }
  });
}

}  // namespace
}  // namespace shardwise::test
