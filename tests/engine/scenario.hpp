// A made-up training run, which both the engine and an fp64 reference on one process can do.
//
// Each gradient depends on the weights that its rank sees, in its own and in distant elements, so
// stale weights give a wrong result.
#pragma once

#include <optional>

#include "tests/support/reference.hpp"

namespace shardwise::test {

struct ParamShape {
  int64_t count;
  sw_dtype dtype = SW_F32;
  size_t group = 0;
  size_t unit = 0;
  sw_role role = SW_TRAINED;
  // The first parameter that is the same tensor.
  std::optional<size_t> tie = {};
};

// How the caller goes through the units.
enum class Walk : uint8_t {
  kOneByOne,
  // Unit 0 is held round all the others.
  kInsideRoot,
  // Each is acquired before the one before it is released.
  kOverlapping,
  // Each runs forward again in the backward pass.
  kRecomputing,
  // Unit 0 runs again at the end.
  kFirstTwice,
  // Each rank, anew in each pass, leaves some units out, and may change their order.
  kOwnUnits,
  // It also calls some several times.
  kOwnCounts
};

struct Scenario {
  std::vector<ParamShape> params = {{700},
                                    {1, SW_F32, 1},
                                    {0, SW_F32, 0, 1},
                                    {2100, SW_F32, 0, 1},
                                    {64, SW_F32, 2, 2},
                                    {333, SW_F32, 1, 2},
                                    {5, SW_F32, 0, 3},
                                    {129, SW_F32, 2, 3}};
  std::vector<sw_optimizer> groups = {adamw(0.01, 0.1), sgd(0.02, 0.01, 0.9, 0, true),
                                      adam(0.02, 0.05)};
  int stage = 2;
  size_t bucket_bytes = 1500;
  double norm_type = 2;
  sw_clipping clip = clipping(0);
  int steps = 20;
  int passes = 1;
  // The chance that a rank has no gradient for a parameter in a pass.
  double unused = 0;
  // Each rank reports its gradients in an order of its own, and anew in each pass.
  bool shuffled = false;
  bool separate_norm = false;
  bool own_stream = false;
  bool write_back = false;
  uint64_t seed = 1;

  int shard_ranks = 0;
  std::optional<sw_dtype> wire = {};
  std::optional<sw_scaler> scaler = {};
  // In this step the last rank's gradients have an infinity.
  int bad_step = -1;
  // 1 for the optimizer, 2 for the gradients too.
  int offload = 0;
  // Only the last pass reduces.
  bool no_sync = false;
  bool weighted = false;
  // Some ranks lack some batches.
  bool uneven = false;
  // The caller steps group 1.
  bool external = false;
  std::vector<size_t> grad_order = {};
  // A bit for each unit.
  uint32_t kept_units = 0;
  bool prefetch = true;
  // Some ranks gather some units into memory of their own.
  bool own_memory = false;
  Walk walk = Walk::kOneByOne;
  // The reference knows nothing of these two.
  int state_bits = 32;
  sw_codec compress = SW_CODEC_NONE;

  size_t owner(size_t param) const { return params[param].tie.value_or(param); }
  size_t unit_count() const;
  bool ranks_differ() const { return walk >= Walk::kOwnUnits; }
};

struct History {
  // Of each parameter after the last step; its master weights, if it has them.
  std::vector<Values> weights;
  // Of each step; nothing where it was not asked for.
  std::vector<std::optional<double>> norms;
  double loss_scale = 1;
};

struct Moment {
  int rank;
  int step;
  int pass;
};

// One thing that a rank does in a pass.
struct Action {
  enum Kind : uint8_t { kAcquire, kRelease, kGive } kind;
  // A unit, or for kGive a parameter.
  size_t index;
  sw_pass pass = SW_BACKWARD;
  // Which of the parameter's gradients in this pass it is, and whether the last.
  int turn = 0;
  bool is_last = true;
};

// Without a moment they go through every unit.
std::vector<Action> forward_actions(const Scenario& s, std::optional<Moment> at = {});
std::vector<Action> backward_actions(const Scenario& s, Moment at);

uint64_t seed_of(const Scenario& s, Moment at, size_t param);
Values initial_weights(const Scenario& s, size_t param, int rank);
// Times the loss scale, in the parameter's type.
std::optional<Values> gradient(const Scenario& s, Moment at, int ranks, const Action& give,
                               const Values& weights, double scale);
bool has_batch(const Scenario& s, Moment at, int ranks);
double weight_of(const Scenario& s, Moment at);
sw_optimizer scheduled(const Scenario& s, size_t group, int step);

History train_reference(const Scenario& s, int ranks);

}  // namespace shardwise::test
