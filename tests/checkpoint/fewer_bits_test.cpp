// Checkpoints of engines with 8-bit state, and with compression between machines.
#include "tests/checkpoint/support.hpp"
#include "tests/support/codecs.hpp"

namespace shardwise::test {
namespace {

using FewerBits = EngineTest;
RUN_ON_EACH_DEVICE(FewerBits);

struct Settings {
  int stage;
  int state_bits = 8;
  sw_codec compress = SW_CODEC_NONE;
  // It changes the first weights, which a load must replace.
  int seed = 1;
};

class Model : public SmallModel {
 public:
  Model(const Rank& rank, sw_comm* comm, Settings settings)
      : SmallModel(rank, settings.stage,
                   {{"a", random_values(settings.seed, 2100, SW_BF16), {21, 100}, SW_BF16},
                    {"b", random_values(settings.seed, 333, SW_F16, 1e-3), {}, SW_F16},
                    {"c", random_values(settings.seed, 65)}},
                   {adamw(1e-3, 0.1)}),
        is_first_(rank.rank == 0) {
    options.state_bits = settings.state_bits;
    options.compress = settings.compress;
    options.weighted = 1;
    options.move_params_to_cpu = settings.seed == 2;
    create(comm);
  }

  // Only rank 0 has a batch, so that the number of ranks changes no sum.
  void train(int steps) const {
    for (; steps > 0; --steps) {
      std::vector<Values> gradients = {weights(0), weights(1), weights(2)};
      if (!is_first_) gradients.clear();
      backward(gradients);
      sw::check(sw_engine_add_weight(*this, is_first_ ? 1 : 0));
      step();
    }
  }

  Values state() const {
    std::vector<Values> all;
    for (size_t param = 0; param < params.size(); ++param) {
      all.insert(all.end(), {weights(param), tensor(param, "master"), tensor(param, "moment1"),
                             tensor(param, "moment2")});
    }
    return join(all);
  }

 private:
  bool is_first_;
};

TEST_P(FewerBits, StateReshardsAndPassesThroughAnFp32EngineBitForBit) {
  const Scratch folder;
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    const Model model(rank, comm, {.stage = 3});
    model.train(3);
    sw_save_options options = SW_SAVE_OPTIONS_INIT;
    options.background = 1;
    sw::check(save(model, folder / "first", options));
    sw::check(sw_checkpoint_wait(model, 120));
  });
  run_connected({device(), 3}, [&](const Rank& rank, sw_comm* comm) {
    const Model straight(rank, comm, {.stage = 1});
    straight.train(3);
    const Model wide(rank, comm, {.stage = 2, .state_bits = 32, .seed = 3});
    sw::check(load(wide, folder / "first"));
    EXPECT_TRUE(same(wide.state(), straight.state()));
    sw::check(save(wide, folder / "second"));

    straight.train(2);
    for (const int stage : {0, 2, 3}) {
      const Model resumed(rank, comm, {.stage = stage, .seed = stage});
      sw::check(load(resumed, folder / (stage == 0 ? "first" : "second")));
      resumed.train(2);
      EXPECT_TRUE(same(resumed.state(), straight.state())) << "stage " << stage;
    }
  });
}

TEST_P(FewerBits, AnFp32CheckpointLoadsToTheNearestCodes) {
  const Scratch folder;
  run_connected({device(), 2}, [&](const Rank& rank, sw_comm* comm) {
    const Model wide(rank, comm, {.stage = 2, .state_bits = 32});
    wide.train(2);
    sw::check(save(wide, folder));
    const Model narrow(rank, comm, {.stage = 3, .seed = 2});
    sw::check(load(narrow, folder));
    EXPECT_TRUE(same(narrow.weights(0), wide.weights(0)));
    EXPECT_TRUE(close(narrow.tensor(0, "master"), wide.tensor(0, "master"), 0x1p-16));
    EXPECT_TRUE(close(narrow.tensor(2, "moment1"),
                      ReferenceCodec(SW_CODEC_SQUARE_ROOT).round_trip(wide.tensor(2, "moment1")),
                      1e-6));
    EXPECT_TRUE(close(narrow.tensor(2, "moment2"),
                      ReferenceCodec(SW_CODEC_FOURTH_ROOT).round_trip(wide.tensor(2, "moment2")),
                      1e-6));
  });
}

TEST_P(FewerBits, ACompressedRunResumesAndRollsBackBitForBit) {
  const Scratch folder;
  run_connected(on_two_machines(device(), 2), [&](const Rank& rank, sw_comm* comm) {
    for (const Settings& settings : {Settings{2, 32, SW_CODEC_INT4}, Settings{2, 8, SW_CODEC_INT4},
                                     Settings{3, 8, SW_CODEC_INT8}}) {
      const Model model(rank, comm, settings);
      model.train(2);
      sw::check(save(model, folder));
      size_t bytes = 0;
      sw::check(sw_engine_local_bytes(model, &bytes));
      Bytes local(bytes);
      sw::check(sw_engine_export(model, local.data(), bytes, model.stream));
      model.train(2);
      const Values expected = model.state();

      const Model resumed(rank, comm, settings);
      sw::check(load(resumed, folder));
      resumed.train(2);
      EXPECT_TRUE(same(resumed.state(), expected));
      sw::check(sw_engine_import(model, local.data(), bytes, model.stream));
      model.train(2);
      EXPECT_TRUE(same(model.state(), expected));
    }
  });
}

TEST_P(FewerBits, ACompressedRunSavesItsExactMastersForAnyEngine) {
  const Scratch folder;
  run_connected(on_two_machines(device(), 2), [&](const Rank& rank, sw_comm* comm) {
    const Model model(rank, comm, {2, 32, SW_CODEC_INT4});
    model.train(2);
    sw::check(save(model, folder / "compressed"));
    const Values master = model.tensor(2, "master");
    EXPECT_FALSE(same(model.weights(2), master));

    const Model exact(rank, comm, {.stage = 3, .state_bits = 32, .seed = 3});
    sw::check(load(exact, folder / "compressed"));
    EXPECT_TRUE(same(exact.weights(2), master));
    sw::check(save(exact, folder / "exact"));
    sw::check(load(model, folder / "exact"));
    EXPECT_TRUE(same(model.state(), exact.state()));

    if (rank.rank != 0) return;
    sw_consolidate_options options = SW_CONSOLIDATE_OPTIONS_INIT;
    options.with_optimizer = 1;
    for (const char* name : {"compressed", "exact"}) {
      sw::check(consolidate(folder / name, folder / (name + std::string(".safetensors")), options));
    }
    EXPECT_TRUE(contents(folder / "compressed.safetensors") ==
                contents(folder / "exact.safetensors"));
  });
}

}  // namespace
}  // namespace shardwise::test
