#include "tests/engine/training.hpp"

#include "tests/engine/tensors.hpp"

namespace shardwise::test {
namespace {

constexpr size_t kExternalGroup = 1;

// It waits for its stream only between the forward and the backward pass, since waiting would hide
// a missing fence.
class Trainer {
 public:
  Trainer(const Scenario& s, const Rank& rank, sw_comm* comm)
      : s_(s),
        rank_(rank),
        comm_(comm),
        stream_(rank.device, s.own_stream),
        norm_(rank.device, SW_F64, {0}) {
    for (size_t i = 0; i < s.params.size(); ++i) {
      const ParamShape& shape = s.params[i];
      own_weights_.emplace_back(rank.device, shape.dtype, initial_weights(s, i, rank.rank), i % 2);
      own_grads_.emplace_back(rank.device, SW_F32, Values(shape.count), i % 3);
      for (auto& seen : seen_) seen.emplace_back(rank.device, shape.dtype, Values(shape.count));
    }
    create(comm);
    own_units_.resize(s.unit_count());
    for (size_t i = 0; s.own_memory && i < s.params.size(); ++i) {
      size_t offset = 0;
      size_t bytes = 0;
      sw::check(sw_engine_locate(engine(), i, &offset, &bytes));
      const size_t unit = s.params[i].unit;
      if ((unit + rank.rank) % 2 == 0) own_units_[unit].emplace(rank.device, SW_U8, Values(bytes));
    }
  }

  History run() const {
    History history;
    for (int step = 0; step < s_.steps; ++step) {
      for (int pass = 0; pass < s_.passes; ++pass) run_pass({rank_.rank, step, pass});
      history.norms.push_back(update(step));
    }
    for (const Values& seen : forward()) {
      const size_t param = history.weights.size();
      const ParamShape& shape = s_.params[param];
      history.weights.push_back(shape.role == SW_TRAINED
                                    ? whole_tensor(engine(), rank_, param, "master", shape.count)
                                    : seen);
      if (s_.compress == SW_CODEC_NONE) {
        EXPECT_TRUE(same(seen, round_to(shape.dtype, history.weights.back()))) << param;
        continue;
      }
      EXPECT_TRUE(is_alike_on_all_ranks(seen, rank_, comm_)) << param;
      if (shape.role != SW_TRAINED) {
        history.weights.back() =
            whole_tensor(engine(), rank_, param, "weights", shape.count, shape.dtype);
      }
      // Stage 3 errs by a share of the weights, and the others by one of a step and by rounding.
      const Values& exact = history.weights.back();
      const Values moved = exact - initial_weights(s_, s_.owner(param), 0);
      EXPECT_LE(p_norm(seen - exact, 2),
                0.01 * p_norm(exact, 2) + (s_.stage < 3 ? 0.08 * p_norm(moved, 2) : 0))
          << param;
    }
    history.loss_scale = loss_scale();
    return history;
  }

 private:
  sw_engine* engine() const { return engine_.get(); }

  void create(sw_comm* comm) {
    std::vector<std::string> names(s_.params.size());
    std::vector<std::array<int64_t, 2>> extents(s_.params.size());
    std::vector<sw_param> params;
    for (size_t i = 0; i < s_.params.size(); ++i) {
      const ParamShape& shape = s_.params[i];
      names[i] = "param " + std::to_string(i);
      // Stage 3 compresses matrices, and not vectors.
      extents[i] = {shape.count, 1};
      params.push_back({names[i].c_str(), shape.dtype, shape.count > 64 ? 2 : 1, extents[i].data(),
                        own_weights_[s_.owner(i)].data(), shape.group, shape.unit,
                        shape.tie ? names[*shape.tie].c_str() : nullptr, shape.role, 0});
    }
    std::vector<sw_optimizer> groups = s_.groups;
    if (s_.external) groups[kExternalGroup] = SW_EXTERNAL_INIT;
    std::vector<int32_t> reshards(s_.unit_count());
    for (size_t unit = 0; unit < reshards.size(); ++unit)
      reshards[unit] = ~s_.kept_units >> unit & 1;

    sw_engine_options options = SW_ENGINE_OPTIONS_INIT;
    options.stage = s_.stage;
    options.shard_ranks = s_.shard_ranks;
    options.groups = groups.data();
    options.group_count = groups.size();
    options.norm_type = s_.norm_type;
    options.scaler = s_.scaler ? &*s_.scaler : nullptr;
    options.wire_dtype = s_.wire ? *s_.wire : SW_OWN_DTYPE;
    options.weighted = s_.weighted;
    options.move_params_to_cpu = s_.offload >= 1;
    options.move_grads_to_cpu = s_.offload >= 2;
    options.bucket_bytes = s_.bucket_bytes;
    options.grad_order = s_.grad_order.empty() ? nullptr : s_.grad_order.data();
    options.write_back = s_.write_back;
    options.reshard_units = reshards.data();
    options.prefetch = s_.prefetch;
    options.state_bits = s_.state_bits;
    options.compress = s_.compress;
    options.poison = 1;
    options.stream = stream_;
    engine_ = sw::make_engine(comm, params, &options);
    if (s_.external) sw::check(sw_engine_add_state(engine(), "velocity"));
  }

  double loss_scale() const {
    const float* scale = nullptr;
    sw::check(sw_engine_loss_scale(engine(), &scale));
    return decode(SW_F32, stream_.read(scale, sizeof *scale))[0];
  }

  void hold_back() const {
    rank_.pause();
    if (rank_.is_held_back) stream_.lag();
  }

  // The weights are copied as late as they may be read.
  void acquire_or_release(const Action& action) const {
    const size_t unit = action.index;
    if (action.kind == Action::kAcquire) {
      void* into = own_units_[unit] ? own_units_[unit]->data() : nullptr;
      sw::check(sw_engine_acquire(engine(), unit, action.pass, into, nullptr, stream_));
      return;
    }
    if (unit % 2 == 0) hold_back();
    for (size_t i = 0; i < s_.params.size(); ++i) {
      if (s_.params[i].unit != unit) continue;
      void* weights = own_weights_[s_.owner(i)].data();
      if (!s_.write_back) sw::check(sw_engine_weights(engine(), i, &weights));
      stream_.copy(seen_[action.pass][i].data(), weights, seen_[action.pass][i].size());
    }
    sw::check(sw_engine_release(engine(), unit, action.pass, stream_));
  }

  std::vector<Values> seen(sw_pass pass) const {
    std::vector<Values> all;
    for (const Array& array : seen_[pass]) all.push_back(array.read(stream_));
    return all;
  }

  std::vector<Values> forward() const {
    for (const Action& action : forward_actions(s_)) acquire_or_release(action);
    if (!last_forward_.empty() && !s_.ranks_differ()) {
      EXPECT_TRUE(same(join(seen(SW_BACKWARD)), join(last_forward_))) << "in the backward pass";
    }
    return seen(SW_FORWARD);
  }

  // The weights of all units are read alone, and the acquires must then give the same.
  std::vector<Values> forward_alone(Moment at) const {
    std::vector<Values> all;
    for (size_t i = 0; i < s_.params.size(); ++i) {
      const ParamShape& shape = s_.params[i];
      all.push_back(read_alone(engine(), i, "weights/pass", shape.count, shape.dtype, stream_));
    }
    for (const Action& action : forward_actions(s_, at)) acquire_or_release(action);
    return all;
  }

  void expect_own_units_seen(Moment at) const {
    for (const Action& action : forward_actions(s_, at)) {
      for (size_t i = 0; i < s_.params.size(); ++i) {
        if (s_.params[i].unit != action.index || action.kind != Action::kAcquire) continue;
        for (const auto& seen : seen_) EXPECT_TRUE(same(seen[i].read(stream_), last_forward_[i]));
      }
    }
  }

  void run_pass(Moment at) const {
    const bool is_real = has_batch(s_, at, rank_.size);
    int any = 1;
    if (s_.uneven) sw::check(sw_engine_next_batch(engine(), is_real, &any));
    EXPECT_EQ(any, 1);
    sw::check(sw_engine_set_sync(engine(), !s_.no_sync || at.pass + 1 == s_.passes));
    last_forward_ = s_.ranks_differ() ? forward_alone(at) : forward();
    const double scale = is_real ? loss_scale() : NAN;
    if (s_.weighted) sw::check(sw_engine_add_weight(engine(), weight_of(s_, at)));

    for (const Action& action : backward_actions(s_, at)) {
      if (action.kind != Action::kGive) {
        acquire_or_release(action);
        continue;
      }
      const size_t param = action.index;
      if ((param + at.step) % 3 == 0) hold_back();
      const auto g = gradient(s_, at, rank_.size, action, last_forward_[param], scale);
      if (g) give(param, *g, (param + at.step + at.rank) % 3);
      // Announcing a gradient, or the lack of one, is optional.
      if (action.is_last && (g ? (param + at.step) % 5 : param % 2) != 0) {
        sw::check(sw_engine_grad_ready(engine(), param, stream_));
      }
    }
    rank_.pause();
    sw::check(sw_engine_backward_end(engine(), stream_));
    if (s_.ranks_differ()) expect_own_units_seen(at);
  }

  // The even and the odd elements add up to the whole with no rounding.
  static Values half_of(Values g, size_t parity) {
    for (size_t i = parity; i < g.size(); i += 2) g[i] = 0;
    return g;
  }

  // In the engine's buffer, from a tensor of our own, or a part each way.
  void give(size_t param, const Values& g, size_t way) const {
    void* buffer = nullptr;
    int add = 1;
    if (way != 1) sw::check(sw_engine_grad_buffer(engine(), param, &buffer, &add, stream_));
    if (add == 0) {
      stream_.write(buffer, encode(s_.params[param].dtype, way == 0 ? g : half_of(g, 0)));
      if (way == 0) return;
    }
    stream_.write(own_grads_[param].data(), encode(SW_F32, add == 1 ? g : half_of(g, 1)));
    sw::check(sw_engine_add_grad(engine(), param, own_grads_[param].data(), SW_F32, stream_));
  }

  std::optional<double> update(int step) const {
    for (size_t group = 0; group < s_.groups.size(); ++group) {
      const sw_optimizer optimizer = scheduled(s_, group, step);
      if (s_.external && group == kExternalGroup) continue;
      sw::check(sw_engine_set_optimizer(engine(), group, &optimizer));
    }
    hold_back();
    if (s_.external) return update_externally(step);
    if (!s_.separate_norm) {
      sw::check(sw_engine_step(engine(), &s_.clip, stream_));
      if (step + 1 < s_.steps) return std::nullopt;
      sw_step_report report = SW_STEP_REPORT_INIT;
      sw::check(sw_engine_wait(engine(), &report));
      return report.norm;
    }
    sw::check(sw_engine_norm(engine(), norm_.data<double>(), stream_));
    const double norm = norm_.read(stream_)[0];
    // No peer may write weights that this rank can still read.
    EXPECT_TRUE(same(join(forward()), join(last_forward_)));
    sw::check(sw_engine_update(engine(), &s_.clip, stream_));
    return norm;
  }

  double update_externally(int step) const {
    sw::check(sw_engine_norm(engine(), nullptr, stream_));
    sw::check(sw_engine_clip(engine(), &s_.clip, stream_));
    std::vector<uint8_t> stepped(s_.params.size());
    sw_step_report report = SW_STEP_REPORT_INIT;
    report.stepped = stepped.data();
    sw::check(sw_engine_wait(engine(), &report));
    for (size_t i = 0; i < stepped.size(); ++i) {
      if (stepped[i] == 0 || s_.params[i].tie || s_.params[i].group != kExternalGroup) continue;
      const Shard master(engine(), i, "master");
      const Shard velocity(engine(), i, "velocity");
      ReferenceTensor tensor(master.read(stream_));
      tensor.moment1 = velocity.read(stream_);
      tensor.steps = 1;  // Without dampening, the first step is like any other.
      tensor.step(scheduled(s_, kExternalGroup, step), Shard(engine(), i, "grad").read(stream_));
      master.write(tensor.weights, stream_);
      velocity.write(tensor.moment1, stream_);
    }
    sw::check(sw_engine_update(engine(), nullptr, stream_));
    return report.norm;
  }

  const Scenario& s_;
  const Rank& rank_;
  sw_comm* comm_;
  TestStream stream_;
  Array norm_;
  std::vector<Array> own_weights_;
  std::vector<Array> own_grads_;
  std::vector<std::optional<Array>> own_units_;
  // The weights as each pass last saw them.
  std::array<std::vector<Array>, 2> seen_;
  mutable std::vector<Values> last_forward_;
  sw::Engine engine_;
};

// The codes' errors are a share of each step, so it is the change of the weights that is compared.
void expect_close_in_fewer_bits(const Scenario& s, const History& actual, const History& expected) {
  const double tolerance = s.compress == SW_CODEC_INT4 ? 0.15 : 0.02;
  for (size_t i = 0; i < s.params.size(); ++i) {
    const Values error = actual.weights[i] - expected.weights[i];
    const Values change = initial_weights(s, s.owner(i), 0) - expected.weights[i];
    const bool is_corrected = s.state_bits == 8 && s.params[i].role == SW_TRAINED;
    const double corrections =
        is_corrected ? s.steps * 0x1p-15 * p_norm(expected.weights[i], 2) : 0;
    EXPECT_LE(p_norm(error, 2), tolerance * p_norm(change, 2) + corrections) << "parameter " << i;
  }
  for (int step = 0; step < s.steps; ++step) {
    if (!actual.norms[step]) continue;
    const double right = *expected.norms[step];
    EXPECT_TRUE(std::isfinite(right) ? close({*actual.norms[step]}, {right}, tolerance)
                                     : !std::isfinite(*actual.norms[step]))
        << "step " << step;
  }
}

}  // namespace

History train(const Scenario& scenario, const Rank& rank, sw_comm* comm) {
  return Trainer(scenario, rank, comm).run();
}

void expect_close(const Scenario& s, const History& actual, const History& expected) {
  EXPECT_EQ(actual.loss_scale, expected.loss_scale);
  if (s.state_bits == 8 || s.compress != SW_CODEC_NONE) {
    return expect_close_in_fewer_bits(s, actual, expected);
  }
  bool rounds = s.wire.value_or(SW_F32) != SW_F32;
  for (const ParamShape& shape : s.params)
    rounds |= shape.dtype != SW_F32 && shape.role == SW_TRAINED;
  const double tolerance = rounds ? 1e-4 : 1e-5;
  for (size_t i = 0; i < s.params.size(); ++i) {
    EXPECT_TRUE(close(actual.weights[i], expected.weights[i], tolerance)) << "parameter " << i;
  }
  for (int step = 0; step < s.steps; ++step) {
    if (!actual.norms[step]) continue;
    const Values norm = {*actual.norms[step]};
    const double right = *expected.norms[step];
    EXPECT_TRUE(std::isfinite(right) ? close(norm, {right}, tolerance) : same(norm, {right}))
        << "step " << step;
  }
}

}  // namespace shardwise::test
