#include "tests/engine/training.hpp"

#include <numeric>
#include <optional>
#include <random>

namespace shardwise::test {
namespace {

struct Moment {
  int rank;
  int step;
  int pass;
};

uint64_t seed_of(const Scenario& s, Moment at, size_t param) {
  return (((s.seed * 31 + at.rank) * 1009 + at.step) * 7 + at.pass) * 1013 + param;
}

// Away from zero, where a relative error means nothing.
Values initial_weights(const Scenario& s, size_t param, int rank) {
  Values values = random_values(seed_of(s, {rank, -1, 0}, param), s.params[param].count);
  for (double& w : values) w += w < 0 ? -1 : 1;
  return round_to(s.params[param].dtype, values);
}

std::optional<Values> gradient(const Scenario& s, Moment at, size_t param, const Values& w) {
  Values g = random_values(seed_of(s, at, param), w.size() + 1);
  if (std::abs(g.back()) < s.unused) return std::nullopt;
  g.pop_back();
  for (size_t i = 0; i < w.size(); ++i)
    g[i] = 0.2 * g[i] + w[i] + 0.3 * w[(i + w.size() / 2) % w.size()];
  return round_to(s.params[param].dtype, g);
}

sw_optimizer scheduled(const Scenario& s, size_t group, int step) {
  sw_optimizer optimizer = s.groups[group];
  optimizer.lr *= 1 - 0.04 * step;
  optimizer.beta1 -= 0.001 * step;
  return optimizer;
}

class Trainer {
 public:
  Trainer(const Scenario& s, const Rank& rank, sw_comm* comm)
      : s_(s), rank_(rank), stream_(rank.device, s.own_stream), norm_(rank.device, SW_F64, {0}) {
    std::vector<std::string> names(s.params.size());
    std::vector<sw_param> params;
    for (size_t i = 0; i < s.params.size(); ++i) {
      const ParamShape& shape = s.params[i];
      names[i] = "param " + std::to_string(i);
      own_weights_.emplace_back(rank.device, shape.dtype, initial_weights(s, i, rank.rank), i % 2);
      own_grads_.emplace_back(rank.device, SW_F32, Values(shape.count), i % 3);
      params.push_back(
          {names[i].c_str(), shape.dtype, 1, &shape.count, own_weights_[i].data(), shape.group});
    }
    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = s.stage;
    options.write_back = s.write_back ? 1 : 0;
    options.bucket_bytes = s.bucket_bytes;
    options.norm_type = s.norm_type;
    options.groups = s.groups.data();
    options.group_count = s.groups.size();
    options.stream = stream_;
    engine_ = sw::make_engine(comm, params, &options);
  }

  History run() const {
    History history;
    for (int step = 0; step < s_.steps; ++step) {
      for (int pass = 0; pass < s_.passes; ++pass) backward({rank_.rank, step, pass}, forward());
      history.norms.push_back(update(step));
    }
    history.weights = forward();
    return history;
  }

 private:
  sw_engine* engine() const { return engine_.get(); }

  std::vector<Values> forward() const {
    rank_.pause();
    std::vector<Values> all;
    for (size_t i = 0; i < s_.params.size(); ++i) {
      const void* weights = own_weights_[i].data();
      if (!s_.write_back) sw::check(sw_engine_weights(engine(), i, &weights));
      const sw_dtype dtype = s_.params[i].dtype;
      all.push_back(decode(dtype, stream_.read(weights, s_.params[i].count * width_of(dtype))));
    }
    return all;
  }

  void backward(Moment at, const std::vector<Values>& weights) const {
    std::vector<size_t> order(s_.params.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (s_.shuffled) std::shuffle(order.begin(), order.end(), std::mt19937(seed_of(s_, at, 0)));
    for (const size_t param : order) {
      if ((param + at.step) % 3 == 0) rank_.pause();
      const auto g = gradient(s_, at, param, weights[param]);
      if (g) give(param, *g, (param + at.step + at.rank) % 3);
      // A missing gradient may be announced or not.
      if (g || param % 2 == 0) sw::check(sw_engine_grad_ready(engine(), param, stream_));
    }
    rank_.pause();
    sw::check(sw_engine_backward_end(engine(), stream_));
  }

  // The even and the odd elements add up to the whole with no rounding.
  static Values half_of(Values g, size_t parity) {
    for (size_t i = parity; i < g.size(); i += 2) g[i] = 0;
    return g;
  }

  // In the engine's buffer, from a tensor of our own, or a part each way.
  void give(size_t param, const Values& g, size_t way) const {
    if (way != 1) {
      void* buffer = nullptr;
      int add = -1;
      sw::check(sw_engine_grad_buffer(engine(), param, &buffer, &add, stream_));
      EXPECT_EQ(add, 0);
      stream_.write(buffer, encode(s_.params[param].dtype, way == 0 ? g : half_of(g, 0)));
    }
    if (way != 0) {
      stream_.write(own_grads_[param].data(), encode(SW_F32, way == 1 ? g : half_of(g, 1)));
      sw::check(sw_engine_add_grad(engine(), param, own_grads_[param].data(), SW_F32, stream_));
    }
  }

  double update(int step) const {
    for (size_t group = 0; group < s_.groups.size(); ++group) {
      const sw_optimizer optimizer = scheduled(s_, group, step);
      sw::check(sw_engine_set_optimizer(engine(), group, &optimizer));
    }
    rank_.pause();
    if (!s_.separate_norm) {
      sw::check(sw_engine_step(engine(), &s_.clip, stream_));
      // Waiting would hide a missing fence, so most steps do not.
      if (step + 1 < s_.steps) return NAN;
      sw_step_report report = SW_STEP_REPORT_INIT;
      sw::check(sw_engine_wait(engine(), &report));
      return report.norm;
    }
    sw::check(sw_engine_norm(engine(), norm_.data<double>(), stream_));
    const double norm = decode(SW_F64, stream_.read(norm_.data(), sizeof(double)))[0];
    // No peer may write weights that this rank can still read.
    const Values before = join(forward());
    EXPECT_TRUE(same(join(forward()), before));
    sw::check(sw_engine_update(engine(), &s_.clip, stream_));
    return norm;
  }

  const Scenario& s_;
  const Rank& rank_;
  TestStream stream_;
  Array norm_;
  std::vector<Array> own_weights_;
  std::vector<Array> own_grads_;
  sw::Engine engine_;
};

}  // namespace

History train(const Scenario& scenario, const Rank& rank, sw_comm* comm) {
  return Trainer(scenario, rank, comm).run();
}

History train_reference(const Scenario& s, int ranks) {
  std::vector<ReferenceTensor> model;
  for (size_t i = 0; i < s.params.size(); ++i) model.emplace_back(initial_weights(s, i, 0));
  const auto visible = [&](size_t i) {
    return s.params[i].dtype == SW_F32 ? model[i].weights
                                       : round_to(s.params[i].dtype, model[i].weights);
  };
  History history;
  for (int step = 0; step < s.steps; ++step) {
    std::vector<Values> sums(model.size());
    for (size_t i = 0; i < model.size(); ++i) {
      for (int turn = 0; turn < ranks * s.passes; ++turn) {
        const auto g = gradient(s, {turn % ranks, step, turn / ranks}, i, visible(i));
        if (!g) continue;
        sums[i].resize(g->size());
        for (size_t e = 0; e < g->size(); ++e) sums[i][e] += (*g)[e] / ranks;
      }
    }
    history.norms.push_back(reference_clip(sums, s.clip, s.norm_type));
    for (size_t i = 0; i < model.size(); ++i) {
      if (!sums[i].empty()) model[i].step(scheduled(s, s.params[i].group, step), sums[i]);
    }
  }
  for (size_t i = 0; i < model.size(); ++i) history.weights.push_back(visible(i));
  return history;
}

void expect_close(const Scenario& s, const History& actual, const History& expected) {
  double loosest = 0;
  for (size_t i = 0; i < s.params.size(); ++i) {
    const double tolerance = s.params[i].dtype == SW_F32 ? 1e-5 : 5e-4;
    loosest = std::max(loosest, tolerance);
    EXPECT_TRUE(close(actual.weights[i], expected.weights[i], tolerance)) << "parameter " << i;
  }
  for (int step = s.separate_norm ? 0 : s.steps - 1; step < s.steps; ++step) {
    EXPECT_TRUE(close({actual.norms[step]}, {expected.norms[step]}, loosest)) << "step " << step;
  }
}

}  // namespace shardwise::test
