// Gradients that are given several at a time.
#include <numeric>

#include "tests/engine/small_model.hpp"

namespace shardwise::test {
namespace {

using Batches = EngineTest;
RUN_ON_EACH_DEVICE(Batches);

sw_status add_grads(const SmallModel& model, const std::vector<sw_gradient>& items) {
  return sw_engine_add_grads(model, items.data(), items.size(), sizeof(sw_gradient), model.stream);
}

TEST_P(Batches, AddUpWithEachOtherInAnyTypeAndUnderTiedNames) {
  at_each_stage(2, [](const Rank& rank, sw_comm* comm, int stage) {
    SmallModel model(rank, stage, {{"w", Values(3)}, {"tied", Values(3)}, {"b", Values(3)}});
    model.params[1].tied_to = "w";
    model.params[1].data = nullptr;
    model.create(comm);
    const Array wide(device(), SW_F32, {1, 2, 4.0 * rank.rank});
    const Array narrow(device(), SW_BF16, {10, 20, 30});
    model.open();
    sw::check(add_grads(model, {{2, wide.data(), SW_F32, 0}}));
    sw::check(add_grads(model, {{0, wide.data(), SW_F32, 0},
                                {1, narrow.data(), SW_BF16, 1},
                                {2, wide.data(), SW_F32, 1},
                                {0, nullptr, SW_F32, 1}}));
    sw::check(model.try_end());
    model.step();
    EXPECT_TRUE(same(model.weights(0), {-11, -22, -32}));
    EXPECT_TRUE(same(model.weights(2), {-2, -4, -4}));
  });
}

// One launch takes 1,000 tensors at most. Each has another length, and some are not aligned.
TEST_P(Batches, TakeMoreTensorsThanOneLaunchDoes) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    constexpr size_t kParams = 1'040;
    const auto length_of = [](size_t param) {
      return param % 7 == 0 ? 600 - param % 50 : param % 9;
    };
    std::vector<std::string> names(kParams);
    std::vector<SmallParam> specs;
    for (size_t i = 0; i < kParams; ++i) {
      names[i] = std::to_string(i);
      specs.push_back({names[i].c_str(), Values(1 + length_of(i))});
    }
    SmallModel model(rank, 2, specs);
    model.options.bucket_bytes = 1 << 30;
    model.create(comm);
    Values ramp(kParams + 601);
    std::iota(ramp.begin(), ramp.end(), 0);
    const Array gradients(device(), SW_F32, ramp);
    std::vector<sw_gradient> items;
    items.reserve(kParams);
    for (size_t i = 0; i < kParams; ++i) items.push_back({i, gradients.data(i), SW_F32, 1});
    sw::check(add_grads(model, items));
    sw::check(sw_engine_backward_end(model, model.stream));
    model.step();
    for (size_t i = 0; i < kParams; ++i) {
      Values expected(1 + length_of(i));
      for (size_t k = 0; k < expected.size(); ++k) expected[k] = 0 - static_cast<double>(i + k);
      ASSERT_TRUE(same(model.read(i), expected)) << i;
    }
  });
}

TEST_P(Batches, PassEachBufferOnBeforeTheNextBucketNeedsOne) {
  run_connected({device()}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"a", {0}}, {"b", {0}}, {"c", {0}}, {"d", {0}}});
    model.create(comm);
    const size_t planned = model.memory().buffers;
    const Array one(device(), SW_F32, {1});
    std::vector<sw_gradient> items;
    for (const size_t param : {3, 2, 1, 0}) {
      size_t bucket = SIZE_MAX;
      sw::check(sw_engine_grad_bucket(model, param, &bucket));
      EXPECT_EQ(bucket, 3 - param);
      items.push_back({param, one.data(), SW_F32, 1});
    }
    sw::check(add_grads(model, items));
    EXPECT_EQ(model.phase(SW_PHASE_REDUCE).count, 4);
    EXPECT_EQ(model.memory().buffers, planned);
  });
}

TEST_P(Batches, WithABadItemChangeNothing) {
  run_connected({device(), 1}, [](const Rank& rank, sw_comm* comm) {
    SmallModel model(rank, 2, {{"w", {0}}});
    model.create(comm);
    const Array one(device(), SW_F32, {1});
    const sw_gradient good{0, one.data(), SW_F32, 1};
    EXPECT_TRUE(fails(add_grads(model, {good, good}), SW_ERROR_ORDER, {"\"w\"", "earlier item"}));
    EXPECT_TRUE(fails(add_grads(model, {good, {1, one.data(), SW_F32, 0}}), SW_ERROR_ARGUMENT));
    EXPECT_TRUE(fails(add_grads(model, {{0, one.data(), SW_I32, 0}}), SW_ERROR_ARGUMENT, {"i32"}));
    sw::check(add_grads(model, {good}));
    sw::check(sw_engine_backward_end(model, model.stream));
    EXPECT_EQ(model.step().norm, 1);
  });
}

}  // namespace
}  // namespace shardwise::test
