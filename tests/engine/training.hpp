// A made-up training run, done both by the engine and by an fp64 reference on one process.
//
// Each gradient depends on the weights that its rank sees, in its own and in distant elements, so
// stale weights give a wrong result.
#pragma once

#include "tests/support/ranks.hpp"
#include "tests/support/reference.hpp"

namespace shardwise::test {

struct ParamShape {
  int64_t count;
  sw_dtype dtype = SW_F32;
  size_t group = 0;
};

struct Scenario {
  std::vector<ParamShape> params = {{700},           {1, SW_F32, 1},   {0}, {2100},
                                    {64, SW_F32, 2}, {333, SW_F32, 1}, {5}, {129, SW_F32, 2}};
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
};

struct History {
  // Of each parameter, after the last step.
  std::vector<Values> weights;
  // Of each step.
  Values norms;
};

History train_reference(const Scenario& scenario, int ranks);
History train(const Scenario& scenario, const Rank& rank, sw_comm* comm);

// fp32 tensors to 1e-5. 16-bit ones may differ where the two round a near tie apart.
void expect_close(const Scenario& scenario, const History& actual, const History& expected);

}  // namespace shardwise::test
