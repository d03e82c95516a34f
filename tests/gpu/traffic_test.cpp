// What the kernels ask of memory, and the engine of the host, by the simulator's report.
#include "api/handles.hpp"
#include "bench/gpt2.hpp"
#include "tests/gpu/model.hpp"
#include "tests/gpu/report.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {
namespace {

// The least shares of the bytes that move in 16-byte accesses, and of the sectors' bytes that are
// used.
struct Efficiency {
  double wide = 0.95;
  double sectors = 0.95;
};

void expect_traffic(const Lines& lines, const std::string& kernel, size_t needed,
                    Efficiency least = {}) {
  double moved = 0;
  double wide = 0;
  double sectors = 0;
  for (const nlohmann::json& line : launches_of(lines, kernel)) {
    const double bytes =
        line["global_bytes_read"].get<double>() + line["global_bytes_written"].get<double>();
    moved += bytes;
    wide += bytes * line["share_16_byte"].get<double>();
    sectors += bytes / line["sector_efficiency"].get<double>();
  }
  EXPECT_GE(moved, needed) << kernel;
  EXPECT_LE(moved, 1.02 * static_cast<double>(needed)) << kernel;
  EXPECT_GE(wide, least.wide * moved) << kernel;
  EXPECT_GE(moved, least.sectors * sectors) << kernel;
}

// One layer has every shape but that of the token embedding. GPT2_LAYERS=12 has that too.
std::vector<size_t> counts() {
  const char* asked = std::getenv("GPT2_LAYERS");
  return asked != nullptr ? bench::gpt2_counts(std::stoi(asked)) : bench::gpt2_counts(1, 0);
}

size_t total_of(const std::vector<size_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), size_t{0});
}

using Traffic = OnTheSimulator;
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
    expect(sw_unflatten(args.grads, flat.get(), SW_F32, 1, 0, nullptr), "unflatten_kernel", 4 + 2);
    expect(sw_clip_by_norm(args.grads, norm.data<double>(), 1, nullptr), "clip_kernel", 2 + 2);
    expect(sw_update(&args, &optimizer, &clip, nullptr), "update_kernel", 3 * 8 + 2 + 2);
    expect(sw_norm(args.grads, 2, norm.data<double>(), nullptr, nullptr), "measure_kernel", 2);
  });
}

// A lane has four codes, which is 4 bytes. A record has 68 or 36, and so shares sectors with its
// neighbours, which the report counts for each of them.
TEST_P(Traffic, OfTheCodecsAndOfAnUpdateIn8BitsIsWhatItMustBe) {
  run_ranks({device(), 1}, [](const Rank& rank) {
    Report report;
    const sw::Comm comm = rank.connect();
    const sw::Context context = make_context(device());
    constexpr int64_t kCount = 1 << 21;
    const std::shared_ptr<char> values = zeros(4 * kCount);
    const std::shared_ptr<char> records = zeros(2 * kCount);
    const auto expect = [&](sw_status status, const char* kernel, double bytes_each) {
      sw::check(status);
      ok(cudaDeviceSynchronize());
      expect_traffic(report.news(), kernel, std::llround(bytes_each * kCount),
                     {.wide = 0, .sectors = 0.7});
    };
    for (const auto& [codec, dtype, bytes] : {std::tuple{SW_CODEC_INT8, SW_BF16, 2 + 68 / 64.0},
                                              {SW_CODEC_INT4, SW_F32, 4 + 36 / 64.0}}) {
      expect(sw_encode(context.get(), values.get(), kCount, dtype, codec, records.get(), nullptr),
             "encode_kernel", bytes);
      expect(sw_decode(context.get(), values.get(), kCount, dtype, codec, records.get(), nullptr),
             "decode_kernel", bytes);
    }

    const sw_param param{"w", SW_BF16, 1, &kCount, nullptr, 0, 0, nullptr, SW_TRAINED, 0};
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.state_bits = 8;
    const sw::Engine engine = sw::make_engine(comm.get(), {param}, &options);
    report.news();
    sw::check(sw_engine_add_grad(engine.get(), 0, values.get(), SW_BF16, nullptr));
    expect(sw_engine_backward_end(engine.get(), nullptr), "reduce_kernel", 2 + 2);
    expect(sw_engine_step(engine.get(), nullptr, nullptr), "encoded_update_kernel",
           2 + 2 * (2 + 1 + 2 * 68 / 64.0));
  });
}

// Three machines have a rank each. The sums of the others are decoded by the reduction, and the new
// weights are encoded by the update, so neither pass reads or writes an array for the codec's sake.
TEST_P(Traffic, OfACompressedStepHasItsCodecsInsideTheTwoPasses) {
  run_ranks({.device = device(), .size = 3, .machines = {0, 1, 2}}, [](const Rank& rank) {
    Report report;
    setenv("SHARDWISE_TRANSPORT", "nccl", 1);
    const sw::Comm comm = rank.connect();
    constexpr size_t kSlice = 1 << 16;
    constexpr double kRecord = 68 / 64.0;
    Lines step;
    const auto run = [&](int stage, int state_bits) {
      sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
      options.compress = SW_CODEC_INT8;
      options.state_bits = state_bits;
      const Model model(comm.get(), stage, {3 * kSlice}, 1, options);
      report.news();
      model.queue_step();
      model.wait();
      step = report.news();
    };
    const auto expect = [&](const char* kernel, double bytes_each) {
      expect_traffic(step, kernel, std::llround(bytes_each * kSlice), {.wide = 0, .sectors = 0.7});
    };
    const auto expect_codec_kernels = [&](size_t decodes) {
      const auto count = [&](const char* name) { return launches_of(step, name).size(); };
      EXPECT_EQ(count("encode_kernel") - count("and_encode_kernel"), 2);  // For the other machines.
      EXPECT_EQ(count("decode_kernel"), decodes);
    };

    run(2, 32);
    expect("decode_and_reduce_kernel", 4 + 2 * kRecord + 4);
    expect("update_and_encode_kernel", 3 * 8 + 4 + 2 + 2 + kRecord);
    expect_codec_kernels(1);  // The differences that arrive.
    run(2, 8);
    expect("decode_and_reduce_kernel", 4 + 2 * kRecord + 2);
    expect("encoded_update_kernel", 2 + 2 * (2 + 1 + 2 * kRecord) + 2 + 2 + kRecord);
    expect_codec_kernels(1);
    run(3, 32);
    expect("update_and_encode_kernel", 3 * 8 + 4 + 2 + kRecord);
    expect_codec_kernels(2);  // The gathered unit, and the shard for its checksum.
    run(0, 32);
    expect("reduce_and_encode_kernel", 4 + 2 * kRecord + kRecord);
    expect("decode_and_reduce_kernel", 3 * (kRecord + 4));
    expect_codec_kernels(0);
  });
}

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
    expect_traffic(step, "update_kernel", n / 2 * (3 * 8 + 4 + 2 + 2 * 2));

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
    expect_traffic(lines, "recode_floats_kernel", 2 * n * (2 + 4 + 4 + 2));
    expect_traffic(lines, "exchange_kernel", n * (2 + 2));
    expect_traffic(lines, "reconcile_kernel", n * (2 + 4));
  });
}

// The engine's real launches: a bucket of 25 MiB, of which each of 8 ranks has a slice.
TEST_P(Traffic, OfABucketOnEightRanksFillsAnH100) {
  run_ranks({device(), 8}, [](const Rank& rank) {
    Report report;
    const sw::Comm comm = rank.connect();
    constexpr size_t kCount = (25 << 20) / sizeof(float);
    const int64_t shape = kCount;
    const sw_param param{"w", SW_F32, 1, &shape, nullptr, 0, 0, nullptr, SW_TRAINED, 0};
    const sw::Engine engine = sw::make_engine(comm.get(), {param});
    void* zeros = nullptr;
    sw::check(sw_engine_grad_buffer(engine.get(), 0, &zeros, nullptr, nullptr));
    sw::check(sw_engine_backward_end(engine.get(), nullptr));
    sw::check(sw_engine_step(engine.get(), nullptr, nullptr));
    sw::check(sw_engine_wait(engine.get(), nullptr));

    const Lines lines = report.news();
    const size_t peers = comm->is_p2p() ? 7 : 0;
    for (const auto& [kernel, bytes] : {std::pair{"reduce_kernel", 4 + 4 + 4 * peers},
                                        {"update_kernel", 3 * 8 + 4 + 4 * peers}}) {
      expect_traffic(lines, kernel, kCount / 8 * bytes);
      EXPECT_GE(launches_of(lines, kernel).at(0)["grid"][0], 132) << kernel;
    }
    expect_traffic(lines, "checksum_kernel", kCount * 4);
  });
}

// A consumer GPU has one fp64 unit for every 64 of fp32.
TEST_P(Traffic, OfANormHasFewerFp64InstructionsThanElements) {
  run_ranks({device(), 1}, [](const Rank& /*rank*/) {
    Report report;
    constexpr size_t kCount = 1 << 16;
    const Tensors tensors(make_context(device()).get(),
                          {Array(device(), SW_BF16, random_values(1, kCount, SW_BF16))});
    const Array norm(device(), SW_F64, {0});
    for (const double p : {1, 2}) {
      sw::check(sw_norm(tensors, p, norm.data<double>(), nullptr, nullptr));
      ok(cudaDeviceSynchronize());
      const size_t for_each_warp = kCount / 32;
      EXPECT_LT(launches_of(report.news(), "measure_kernel").at(0)["fp64_instructions"],
                for_each_warp);
    }
  });
}

// The stream is shut while the step is queued, so a host that waited, even by polling, would hang.
TEST_P(Traffic, OfASteadyStepHasNoWaitOrAllocationAndLaunchesByUnit) {
  run_ranks({device()}, [](const Rank& rank) {
    Report report;
    const sw::Comm comm = rank.connect();
    const std::shared_ptr<char> gradient = zeros(2 * 768);
    const auto launches = [&](int stage, size_t units, size_t per_unit) {
      const Model model(comm.get(), stage, std::vector<size_t>(units * per_unit, 768), per_unit);
      model.queue_step(gradient.get());
      model.wait();
      report.news();
      Gate gate(model.stream);
      model.queue_step(gradient.get());
      gate.open();
      model.wait();
      const Lines lines = report.news();
      EXPECT_EQ(count_of(lines, "sync") + count_of(lines, "malloc"), 0) << "at stage " << stage;
      return count_of(lines, "launch") + count_of(lines, "memcpy") + count_of(lines, "nccl") +
             count_of(lines, "event");
    };
    for (const int stage : {0, 1, 2, 3}) {
      const size_t few = launches(stage, 3, 1);
      EXPECT_EQ(launches(stage, 3, 40), few) << "at stage " << stage;
      if (stage == 3) {
        EXPECT_GT(launches(stage, 6, 1), few);
      }
    }
  });
}

}  // namespace
}  // namespace shardwise::test
