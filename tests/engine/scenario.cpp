#include "tests/engine/scenario.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

namespace shardwise::test {
namespace {

std::vector<size_t> forward_units(const Scenario& s, std::optional<Moment> at) {
  std::vector<size_t> units(s.unit_count());
  std::iota(units.begin(), units.end(), 0);
  if (s.walk == Walk::kFirstTwice) units.push_back(0);
  if (!s.ranks_differ() || !at) return units;
  std::mt19937 random(seed_of(s, *at, 1002));
  for (size_t extra = s.walk == Walk::kOwnCounts ? random() % 4 : 0; extra > 0; --extra) {
    units.push_back(random() % s.unit_count());
  }
  std::erase_if(units, [&](size_t /*unit*/) { return random() % 4 == 0; });
  if (random() % 2 == 0) std::shuffle(units.begin(), units.end(), random);
  return units;
}

// Acquires and releases round a call of `use` for each turn of each unit.
template <class Use>
void walk_units(const Scenario& s, std::optional<Moment> at, sw_pass pass,
                std::vector<Action>& actions, const Use& use) {
  std::vector<size_t> units = forward_units(s, at);
  if (pass == SW_BACKWARD) std::reverse(units.begin(), units.end());

  const auto acquire = [&](size_t unit, sw_pass why) {
    actions.push_back({Action::kAcquire, unit, why});
  };
  const auto release = [&](size_t unit, sw_pass why) {
    actions.push_back({Action::kRelease, unit, why});
  };
  const bool overlaps = s.walk == Walk::kOverlapping;
  if (s.walk == Walk::kInsideRoot) acquire(0, pass);
  for (size_t i = 0; i < units.size(); ++i) {
    acquire(units[i], pass);
    if (overlaps && i > 0) release(units[i - 1], pass);
    if (s.walk == Walk::kRecomputing && pass == SW_BACKWARD) {
      acquire(units[i], SW_FORWARD);
      release(units[i], SW_FORWARD);
    }
    use(units[i]);
    if (!overlaps || i + 1 == units.size()) release(units[i], pass);
  }
  if (s.walk == Walk::kInsideRoot) release(0, pass);
}

// What the engine does with one rank's gradients: it adds them up in the parameter's type, in a
// buffer for each tensor (at stage 3, in each unit), and rounds that for the wire.
class RankBuffers {
 public:
  RankBuffers(const Scenario& s, std::vector<std::optional<Values>>& sums) : s_(s), sums_(sums) {}

  void add(size_t param, const Values& gradient) {
    const size_t unit = s_.stage == 3 ? s_.params[param].unit : 0;
    add_to(buffers_[{unit, s_.owner(param)}], s_.params[param].dtype, gradient);
  }

  // In a pass that does not reduce, the buffers of a unit with 16-bit gradients go to sums in fp32.
  void keep(std::optional<size_t> unit) {
    std::erase_if(buffers_, [&](const auto& entry) {
      const auto& [place, buffer] = entry;
      if ((unit && place.first != *unit) || !has_16_bits(place)) return false;
      add_to(kept_[place], SW_F32, buffer);
      return true;
    });
  }

  void reduce(std::optional<size_t> unit) {
    std::erase_if(kept_, [&](const auto& entry) {
      const auto& [place, sum] = entry;
      if (unit && place.first != *unit) return false;
      const sw_dtype travels = s_.wire.value_or(s_.params[place.second].dtype);
      buffers_[place] = round_to(travels, buffers_[place]);
      add_to(buffers_[place], travels, sum);
      return true;
    });
    std::erase_if(buffers_, [&](const auto& entry) {
      const auto& [place, buffer] = entry;
      if (unit && place.first != *unit) return false;
      if (!sums_[place.second]) sums_[place.second].emplace(buffer.size());
      for (size_t e = 0; e < buffer.size(); ++e) {
        (*sums_[place.second])[e] += round_to(s_.wire.value_or(SW_F64), buffer[e]);
      }
      return true;
    });
  }

 private:
  bool has_16_bits(std::pair<size_t, size_t> place) const {
    if (s_.stage < 3) return s_.params[place.second].dtype != SW_F32;
    return std::ranges::any_of(s_.params, [&](const ParamShape& param) {
      return param.unit == place.first && param.role == SW_TRAINED && param.dtype != SW_F32;
    });
  }

  static void add_to(Values& sum, sw_dtype dtype, const Values& values) {
    sum.resize(values.size());
    for (size_t e = 0; e < sum.size(); ++e) sum[e] = round_to(dtype, sum[e] + values[e]);
  }

  const Scenario& s_;
  std::vector<std::optional<Values>>& sums_;
  std::map<std::pair<size_t, size_t>, Values> kept_;
  std::map<std::pair<size_t, size_t>, Values> buffers_;
};

// Adds a rank's gradients of a step to `sums`, and returns its weight.
double contribute(const Scenario& s, Moment at, int ranks,
                  const std::vector<ReferenceTensor>& model, double scale,
                  std::vector<std::optional<Values>>& sums) {
  RankBuffers buffers(s, sums);
  double weight = s.weighted ? 0 : 1;
  for (at.pass = 0; at.pass < s.passes; ++at.pass) {
    const bool syncs = !s.no_sync || at.pass + 1 == s.passes;
    const auto finish = [&](std::optional<size_t> unit) {
      syncs ? buffers.reduce(unit) : buffers.keep(unit);
    };
    std::vector<int> holds(s.unit_count());
    for (const Action& action : backward_actions(s, at)) {
      if (action.kind == Action::kGive && has_batch(s, at, ranks)) {
        const ParamShape& shape = s.params[action.index];
        // The master has 32 bits, and may then lie exactly between two 16-bit values.
        const Values master = round_to(SW_F32, model[s.owner(action.index)].weights);
        const Values seen = round_to(shape.dtype, master);
        if (const auto g = gradient(s, at, ranks, action, seen, scale))
          buffers.add(action.index, *g);
      } else if (action.kind != Action::kGive && action.pass == SW_BACKWARD) {
        holds[action.index] += action.kind == Action::kAcquire ? 1 : -1;
        if (s.stage == 3 && holds[action.index] == 0) finish(action.index);
      }
    }
    finish(std::nullopt);
    if (s.weighted && has_batch(s, at, ranks)) weight += weight_of(s, at);
  }
  return weight;
}

}  // namespace

size_t Scenario::unit_count() const {
  size_t count = 0;
  for (const ParamShape& param : params) count = std::max(count, param.unit + 1);
  return count;
}

std::vector<Action> forward_actions(const Scenario& s, std::optional<Moment> at) {
  std::vector<Action> actions;
  walk_units(s, at, SW_FORWARD, actions, [](size_t) {});
  return actions;
}

std::vector<Action> backward_actions(const Scenario& s, Moment at) {
  std::vector<Action> actions;
  std::mt19937 random(seed_of(s, at, 0));
  walk_units(s, at, SW_BACKWARD, actions, [&](size_t unit) {
    const size_t first = actions.size();
    for (size_t param = s.params.size(); param-- > 0;) {
      const ParamShape& shape = s.params[param];
      if (shape.unit == unit && shape.role == SW_TRAINED) actions.push_back({Action::kGive, param});
    }
    if (s.shuffled) std::shuffle(actions.begin() + first, actions.end(), random);
  });

  std::vector<Action*> gives;
  for (Action& action : actions) {
    if (action.kind == Action::kGive) gives.push_back(&action);
  }
  // With whole weights a gradient may come at any time.
  for (size_t i = 1; s.shuffled && s.stage < 3 && i < gives.size(); ++i) {
    std::swap(gives[i]->index, gives[random() % (i + 1)]->index);
  }
  std::vector<Action*> latest(s.params.size());
  for (Action* give : gives) {
    Action* earlier = std::exchange(latest[give->index], give);
    if (earlier == nullptr) continue;
    earlier->is_last = false;
    give->turn = earlier->turn + 1;
  }
  return actions;
}

uint64_t seed_of(const Scenario& s, Moment at, size_t param) {
  return (((s.seed * 31 + at.rank) * 1009 + at.step) * 7 + at.pass) * 1013 + param;
}

// Away from zero, where a relative error means nothing.
Values initial_weights(const Scenario& s, size_t param, int rank) {
  Values values = random_values(seed_of(s, {rank, -1, 0}, param), s.params[param].count);
  for (double& w : values) w += w < 0 ? -1 : 1;
  return round_to(s.params[param].dtype, values);
}

std::optional<Values> gradient(const Scenario& s, Moment at, int ranks, const Action& give,
                               const Values& weights, double scale) {
  const size_t count = weights.size();
  Values g = random_values(seed_of(s, at, give.index + 500 * give.turn), count + 1);
  if (std::abs(g.back()) < s.unused) return std::nullopt;
  g.pop_back();
  for (size_t i = 0; i < count; ++i) {
    g[i] = scale * (0.2 * g[i] + weights[i] + 0.3 * weights[(i + count / 2) % count]);
  }
  if (at.step == s.bad_step && at.rank + 1 == ranks && count > 0) g.back() = HUGE_VAL;
  return round_to(s.params[give.index].dtype, g);
}

bool has_batch(const Scenario& s, Moment at, int ranks) {
  return !s.uneven || at.rank == at.step % ranks || std::mt19937(seed_of(s, at, 1000))() % 2 == 0;
}

double weight_of(const Scenario& s, Moment at) {
  return static_cast<double>(std::mt19937(seed_of(s, at, 1001))() % 3);
}

sw_optimizer scheduled(const Scenario& s, size_t group, int step) {
  sw_optimizer optimizer = s.groups[group];
  optimizer.lr *= 1 - 0.04 * step;
  optimizer.beta1 -= 0.001 * step;
  return optimizer;
}

History train_reference(const Scenario& s, int ranks) {
  std::vector<ReferenceTensor> model;
  model.reserve(s.params.size());
  for (size_t i = 0; i < s.params.size(); ++i) model.emplace_back(initial_weights(s, i, 0));
  History history{.weights = {}, .norms = {}, .loss_scale = s.scaler ? s.scaler->initial : 1};
  for (int step = 0, good_steps = 0; step < s.steps; ++step) {
    std::vector<std::optional<Values>> sums(model.size());
    double weight = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      weight += contribute(s, {rank, step, 0}, ranks, model, history.loss_scale, sums);
    }
    std::vector<Values> means;
    for (const auto& sum : sums) {
      means.push_back(sum.value_or(Values()));
      for (double& g : means.back()) g /= std::max(weight, 1.0) * history.loss_scale;
    }
    const double norm = reference_clip(means, s.clip, s.norm_type);
    const bool overflow = !std::isfinite(norm);
    history.norms.emplace_back(weight > 0 || overflow ? norm : 0);
    if (s.scaler && (overflow || (weight > 0 && ++good_steps == s.scaler->interval))) {
      history.loss_scale *= overflow ? s.scaler->backoff : s.scaler->growth;
      good_steps = 0;
    }
    for (size_t i = 0; !overflow && weight > 0 && i < model.size(); ++i) {
      if (sums[i]) model[i].step(scheduled(s, s.params[i].group, step), means[i]);
    }
  }
  for (size_t i = 0; i < model.size(); ++i) history.weights.push_back(model[s.owner(i)].weights);
  return history;
}

}  // namespace shardwise::test
