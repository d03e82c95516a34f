#include "tests/kernels/fixture.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {
namespace {

class Update : public KernelTest {
 protected:
  struct Model {
    Tensors params, grads, moment1, moment2;
    Array steps;
    sw_update_args args = SW_UPDATE_ARGS_INIT;
  };

  Model make_model(const std::vector<Values>& weights, sw_dtype grad_dtype = SW_F32,
                   size_t shift = 0, sw_dtype param_dtype = SW_F32) const {
    std::vector<Values> zeros = weights;
    for (Values& tensor : zeros) tensor.assign(tensor.size(), 0);
    Model m{make(param_dtype, weights), make(grad_dtype, zeros, shift), make(SW_F32, zeros),
            make(SW_F32, zeros), Array(device(), SW_I64, Values(weights.size()))};
    m.args = {sizeof m.args,           m.params, m.grads, m.moment1, m.moment2, nullptr,
              m.steps.data<int64_t>(), nullptr,  nullptr};
    return m;
  }

  void step(const Model& model, const std::vector<Values>& grads, const sw_optimizer& optimizer,
            const sw_clipping* clip = nullptr) const {
    for (size_t i = 0; i < grads.size(); ++i) model.grads.arrays[i].write(grads[i]);
    sw::check(sw_norm(model.grads, 2, norm.data<double>(), nullptr, stream));
    sw::check(sw_update(&model.args, &optimizer, clip, stream));
    stream.sync();
  }
};
RUN_ON_EACH_DEVICE(Update);

const std::vector<sw_optimizer> kOptimizers = {adamw(0.1, 0.1), adam(0.1, 0.1), sgd(0.1, 0.1),
                                               sgd(0.1, 0.1, 0.9, 0.25),
                                               sgd(0.1, 0.1, 0.9, 0, true)};

// PyTorch 2.16's weights, in fp64, for kOptimizers.
TEST_P(Update, GivesPyTorchsResults) {
  const std::vector<Values> expected = {{0.7689249109, -1.9776756539, 3.0828665693},
                                        {0.7850508045, -2.0259810944, 3.1507755457},
                                        {0.9227890000, -1.7656180000, 3.0049270000},
                                        {0.6873663125, -1.8902926250, 3.5089389375},
                                        {0.6435283510, -1.4870690620, 3.3836935930}};
  for (size_t i = 0; i < kOptimizers.size(); ++i) {
    const Model model = make_model({{1, -2, 3}});
    ReferenceTensor reference({1, -2, 3});
    for (const Values& gradient : {Values{1, 2, -3}, Values{0.5, -4, 0}, Values{-1, 0.25, 2}}) {
      step(model, {gradient}, kOptimizers[i]);
      reference.step(kOptimizers[i], gradient);
    }
    EXPECT_TRUE(close(model.params.read()[0], expected[i], 2e-7)) << i;
    EXPECT_TRUE(close(reference.weights, expected[i], 1e-9)) << i;
  }
}

TEST_P(Update, UnscalesClipsUpdatesAndCastsInOnePass) {
  constexpr double kLossScale = 1024;
  const sw_clipping clip = clipping(50, 0.3);
  const Array loss_scale(device(), SW_F32, {kLossScale});
  for (size_t variant = 0; variant < 2 * kOptimizers.size(); ++variant) {
    SCOPED_TRACE(variant);
    const sw_optimizer& optimizer = kOptimizers[variant / 2];
    const sw_dtype dtype = kFloatTypes[variant % 3];
    const std::vector<Values> weights = ragged(SW_F32, 10);
    Model model = make_model(weights, dtype, variant % 2);
    const Tensors copies = make(dtype, weights, variant % 2);
    model.args.copies = copies;
    model.args.norm = norm.data<double>();
    model.args.loss_scale = loss_scale.data<float>();

    ReferenceTensor reference(join(weights));
    for (int t = 0; t < 3; ++t) {
      std::vector<Values> grads = ragged(dtype, 20 + t, kLossScale);
      step(model, grads, optimizer, &clip);
      ASSERT_TRUE(same(join(model.grads.read()), join(grads)));
      for (Values& tensor : grads) {
        for (double& g : tensor) g /= kLossScale;
      }
      ASSERT_GT(reference_clip(grads, clip, 2), clip.max_norm);
      reference.step(optimizer, join(grads));
    }
    const Values actual = join(model.params.read());
    EXPECT_TRUE(close(actual, reference.weights, 1e-5));
    EXPECT_TRUE(close(join(model.moment1.read()), reference.moment1, 1e-6));
    EXPECT_TRUE(close(join(model.moment2.read()), reference.moment2, 1e-6));
    EXPECT_TRUE(same(join(copies.read()), round_to(dtype, actual)));
    EXPECT_TRUE(same(model.steps.read(), Values(weights.size(), 3)));
  }
}

TEST_P(Update, RoundsSixteenBitParametersOnce) {
  for (const sw_dtype dtype : {SW_BF16, SW_F16}) {
    const std::vector<Values> weights = ragged(dtype, 11);
    const std::vector<Values> grads = ragged(dtype, 12);
    const Model model = make_model(weights, dtype, 0, dtype);
    step(model, grads, sgd(0.5));
    ReferenceTensor reference(join(weights));
    reference.step(sgd(0.5), join(grads));
    EXPECT_TRUE(
        same(join(model.params.read()), round_to(dtype, round_to(SW_F32, reference.weights))));
  }
}

TEST_P(Update, ChangesNothingIfTheNormIsNotFinite) {
  Model model = make_model({{1, 2}, {3}});
  model.args.norm = norm.data<double>();
  for (const double bad : {NAN, INFINITY}) step(model, {{1, 1}, {bad}}, adamw(0.1, 0.1));
  EXPECT_TRUE(same(join(model.params.read()), {1, 2, 3}));
  EXPECT_TRUE(same(join(model.moment1.read()), {0, 0, 0}));
  EXPECT_TRUE(same(model.steps.read(), {0, 0}));
}

TEST_P(Update, NeedsNoMomentsForPlainSgd) {
  Model model = make_model({{1, 2}});
  model.args.moment1 = model.args.moment2 = nullptr;
  step(model, {{2, 2}}, sgd(0.25));
  EXPECT_TRUE(same(model.params.read()[0], {0.5, 1.5}));
}

TEST_P(Update, RefusesListsAndSettingsThatDoNotFit) {
  const Model model = make_model({{1, 2}, {3}});
  const auto refuses = [&](const char* word, auto change) {
    sw_update_args args = model.args;
    sw_optimizer optimizer = SW_ADAMW_INIT;
    sw_clipping clip = SW_CLIPPING_INIT;
    change(args, optimizer, clip);
    return fails(sw_update(&args, &optimizer, &clip, stream), SW_ERROR_ARGUMENT, {word});
  };
  const Tensors other = make(SW_F32, {{1, 2}, {3, 4}});
  const Tensors narrow = make(SW_BF16, {{1, 2}, {3}});
  EXPECT_TRUE(refuses("tensor 1 has 2", [&](auto& a, auto&, auto&) { a.grads = other; }));
  EXPECT_TRUE(refuses("must be f32", [&](auto& a, auto&, auto&) { a.moment1 = narrow; }));
  EXPECT_TRUE(refuses("moment2 is NULL", [](auto& a, auto&, auto&) { a.moment2 = nullptr; }));
  EXPECT_TRUE(refuses("already uses", [](auto& a, auto&, auto&) { a.moment2 = a.moment1; }));
  EXPECT_TRUE(refuses("steps is NULL", [](auto& a, auto&, auto&) { a.steps = nullptr; }));
  EXPECT_TRUE(refuses("struct_size", [](auto& a, auto&, auto&) { a.struct_size = 0; }));
  EXPECT_TRUE(refuses("norm is NULL", [](auto&, auto&, auto& c) { c.max_norm = 1; }));
  EXPECT_TRUE(refuses("lr", [](auto&, auto& o, auto&) { o.lr = NAN; }));
  EXPECT_TRUE(refuses("beta2", [](auto&, auto& o, auto&) { o.beta2 = 1; }));
  EXPECT_TRUE(refuses("nesterov", [](auto&, auto& o, auto&) { o = sgd(1, 0, 0, 0, true); }));
  stream.sync();
  EXPECT_TRUE(same(join(model.params.read()), {1, 2, 3}));
}

}  // namespace
}  // namespace shardwise::test
