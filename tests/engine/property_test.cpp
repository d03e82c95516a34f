// Random models, options and orders, against the reference.
#include <numeric>
#include <random>

#include "tests/engine/training.hpp"

namespace shardwise::test {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  size_t below(size_t limit) { return random_() % limit; }
  bool one_in(size_t odds) { return below(odds) == 0; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 random_;
};

std::vector<ParamShape> draw_model(Dice& dice) {
  const size_t count = 1 + dice.below(9);
  const size_t units = 1 + dice.below(std::min<size_t>(count, 5));
  const bool is_mixed = dice.one_in(2);
  std::vector<ParamShape> params;
  while (params.size() < count) {
    ParamShape param{dice.among<int64_t>({0, 1, 2, 63, 64, 65, 200, 333, 700, 2100})};
    if (is_mixed) param.dtype = dice.among({SW_F32, SW_BF16, SW_F16});
    param.group = dice.below(3);
    if (dice.one_in(6)) {
      param.role = SW_FROZEN;
      if (dice.one_in(2)) param.dtype = dice.among({SW_U8, SW_F64, SW_BF16});
    }
    if (!params.empty() && dice.one_in(5)) {
      const size_t other = dice.below(params.size());
      param = params[other];
      param.tie = param.tie.value_or(other);
    }
    param.unit = dice.below(units);
    params.push_back(param);
  }
  return params;
}

void draw_optimization(Dice& dice, Scenario& s) {
  s.norm_type = dice.among({2.0, 2.0, 1.0, 3.0, HUGE_VAL});
  s.clip = clipping(dice.among({0.0, 1.0, 30.0}), dice.among({0.0, 0.0, 0.5}));
  s.separate_norm = dice.one_in(3);
  if (dice.one_in(3)) s.wire = dice.among({SW_F32, SW_BF16, SW_F16});
  // It grows until fp16 overflows.
  if (dice.one_in(3)) s.scaler = {sizeof(sw_scaler), 4096, 4, 0.125, dice.among<int64_t>({1, 2})};
  if (dice.one_in(4)) s.bad_step = static_cast<int>(dice.below(s.steps));
  s.offload = dice.among({0, 0, 1, 2});
  const auto is_in_group_1 = [](const ParamShape& p) {
    return p.group == 1 && p.role == SW_TRAINED;
  };
  s.external = dice.one_in(3) && std::any_of(s.params.begin(), s.params.end(), is_in_group_1);
}

void draw_sharding(Dice& dice, Scenario& s, int ranks) {
  s.stage = dice.among({0, 1, 2, 2, 3, 3, 3, 3});
  if (s.stage > 0 && dice.one_in(2)) s.shard_ranks = ranks == 4 ? 2 : dice.among({1, ranks});
  if (s.stage == 3) {
    s.kept_units = dice.among<uint32_t>({0, 0, 1, ~0U, static_cast<uint32_t>(dice.below(32))});
    s.prefetch = !dice.one_in(4);
    s.own_memory = dice.one_in(3);
    return;
  }
  s.bucket_bytes = dice.among<size_t>({1, 1500, 1 << 20});
  s.write_back = dice.one_in(3);
  s.grad_order.resize(dice.one_in(3) ? s.params.size() : 0);
  std::iota(s.grad_order.begin(), s.grad_order.end(), 0);
  std::shuffle(s.grad_order.begin(), s.grad_order.end(), std::mt19937(s.seed));
}

Scenario draw_scenario(uint64_t seed, int ranks) {
  Dice dice(seed);
  Scenario s{.params = draw_model(dice), .steps = 3, .seed = seed};
  s.passes = dice.among({1, 1, 2, 3});
  s.no_sync = dice.one_in(2);
  s.unused = dice.among({0.0, 0.3, 0.8});
  s.shuffled = dice.one_in(2);
  s.own_stream = !dice.one_in(4);
  s.weighted = dice.one_in(3);
  s.uneven = dice.one_in(3);
  s.walk = static_cast<Walk>(dice.below(5));
  draw_optimization(dice, s);
  draw_sharding(dice, s, ranks);
  return s;
}

// Which of a unit's gradients are reduced together then depends on the other ranks' passes. Only in
// fp32 is that too small a difference for the reference to have to know it.
Scenario draw_with_own_units(uint64_t seed, int ranks) {
  Dice dice(~seed);
  Scenario s = draw_scenario(seed, ranks);
  while (s.stage != 3 && !dice.one_in(8)) s = draw_scenario(dice.below(1 << 30), ranks);
  s.walk = dice.among({Walk::kOwnUnits, Walk::kOwnCounts});
  s.steps = 4;
  if (s.walk == Walk::kOwnUnits && !s.no_sync) return s;
  s.wire.reset();
  for (ParamShape& param : s.params) param.dtype = param.role == SW_TRAINED ? SW_F32 : param.dtype;
  return s;
}

// Between machines, only hosts let each rank call its own units.
template <bool kIsOnHost>
Scenario draw_in_fewer_bits(uint64_t seed, int ranks) {
  Dice dice(seed ^ 0x5555);
  Scenario s =
      kIsOnHost && dice.one_in(5) ? draw_with_own_units(seed, ranks) : draw_scenario(seed, ranks);
  s.compress = dice.among({SW_CODEC_NONE, SW_CODEC_INT8, SW_CODEC_INT4});
  s.state_bits = s.compress == SW_CODEC_NONE || dice.one_in(2) ? 8 : 32;
  s.external &= s.state_bits == 32;
  return s;
}

class AnyModel : public OnEachDevice {
 protected:
  // SCENARIOS in the environment sets how many each job draws.
  static void expect_reference(Scenario (*draw)(uint64_t seed, int ranks), int usual_count,
                               bool is_on_machines = false) {
    const char* asked = std::getenv("SCENARIOS");
    const int scenarios = asked != nullptr ? std::stoi(asked) : usual_count;
    for (int ranks = 1; ranks <= 5; ++ranks) {
      for (int held_back = ranks > 1 ? kNobody : 0; held_back < ranks; ++held_back) {
        Job job = is_on_machines ? on_two_machines(device(), ranks) : Job{device(), ranks};
        job.held_back = held_back;
        run_connected(job, [&](const Rank& rank, sw_comm* comm) {
          for (int i = 0; i < scenarios; ++i) {
            const uint64_t seed = 100 * i + 10 * ranks + held_back + 1;
            SCOPED_TRACE("seed " + std::to_string(seed));
            const Scenario scenario = draw(seed, ranks);
            expect_close(scenario, train(scenario, rank, comm), train_reference(scenario, ranks));
          }
        });
        if (HasFailure()) return;
      }
    }
  }
};
RUN_ON_EACH_DEVICE(AnyModel);

TEST_P(AnyModel, MatchesTheReferenceWithAnyOptions) {
  expect_reference(draw_scenario, on_host() ? 20 : 5);
}

TEST_P(AnyModel, MatchesTheReferenceWhenEachRankCallsItsOwnUnits) {
  expect_reference(draw_with_own_units, on_host() ? 6 : 2);
}

TEST_P(AnyModel, StaysNearTheReferenceInFewerBits) {
  expect_reference(on_host() ? draw_in_fewer_bits<true> : draw_in_fewer_bits<false>,
                   on_host() ? 4 : 1, !is_over_p2p());
}

}  // namespace
}  // namespace shardwise::test
