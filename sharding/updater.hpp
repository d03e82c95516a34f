// The second pass: holds this rank's shard of the optimizer's state, and steps it.
#pragma once

#include "sharding/reducer.hpp"
#include "sharding/weights.hpp"

namespace shardwise {

class Updater {
 public:
  Updater(const Config& config, const Layout& layout, const Mesh& mesh, Weights& weights,
          const Reducer& reducer);
  // Sets the master weights to the weights.
  void take_masters(Stream stream);

  void set_optimizer(size_t group, const Optimizer& optimizer);
  std::string describe_groups() const;

  // Collective. Both pointers are to device memory, as in Preparation.
  void update(const Verdict* verdict, const double* uses, Stream stream);

  size_t bytes() const { return masters_.bytes() + moments_[0].bytes() + moments_[1].bytes(); }

 private:
  const Mesh& mesh_;
  Weights& weights_;
  std::vector<Optimizer> groups_;
  bool groups_changed_ = false;
  size_t param_count_;

  // fp32 weights are their own master, so their buckets are empty here.
  Arena masters_;
  std::array<Arena, 2> moments_;
  Memory device_groups_;
  Memory group_of_;
  // Every rank counts the steps of every parameter.
  Memory steps_;
  Memory coefficients_;
  std::vector<Update> updates_;
};

}  // namespace shardwise
