// What an engine is made from: the model's parameters, and options.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/allocator.hpp"
#include "core/encoding.hpp"
#include "kernels/optimizer.hpp"

namespace shardwise {

constexpr int kMaxDimensions = 32;
constexpr size_t kMaxNameBytes = 4096;

// As sw_role and sw_pass.
enum class Role : uint8_t { kTrained, kFrozen, kBuffer };
enum class Pass : uint8_t { kForward, kBackward };

inline const char* name_of(Pass pass) {
  return pass == Pass::kForward ? "SW_FORWARD" : "SW_BACKWARD";
}

template <class... Parts>
[[noreturn]] void out_of_order(const char* call, const Parts&... reason) {
  fail(Status::kOrder, call, " is out of order, because ", reason...);
}

// As sw_param.
struct Param {
  std::string name;
  const ElementType* type = &element_type(Dtype::kF32);
  std::vector<int64_t> shape;
  size_t group = 0;
  // The caller's own tensor, or null.
  void* data = nullptr;
  size_t unit = 0;
  Role role = Role::kTrained;
  std::optional<std::string> tied_to = {};
  // As SW_FROZEN_WITH_MASTER.
  bool is_frozen_with_master = false;
  // The first parameter that is the same tensor, unless this is it. Set by Config::complete.
  std::optional<size_t> tie = {};

  // The engine holds it as `count` elements of `dtype`, which is its type's carrier.
  Dtype dtype() const { return type->carrier; }
  size_t count() const;
  // Whether it has the tensor "master", which may be the weights themselves.
  bool has_master() const { return role == Role::kTrained || is_frozen_with_master; }
  std::string title() const { return cat("parameter \"", name, "\""); }
  // Its type, shape, role and group, in words.
  std::string describe() const;
};

// As sw_engine_options.
struct Config {
  std::vector<Param> params;
  std::vector<Optimizer> groups;
  int stage = 2;
  int shard_ranks = 0;
  double norm_type = 2;
  std::optional<ScalerRule> scaler = {};
  std::optional<Dtype> wire_dtype = {};
  bool weighted = false;
  bool strict = false;
  bool inference = false;
  bool move_params_to_cpu = false;
  bool move_grads_to_cpu = false;
  size_t bucket_bytes = 0;
  std::vector<size_t> grad_order = {};
  bool write_back = false;
  // For each unit: whether its whole weights are freed after each use.
  std::vector<bool> reshards = {};
  bool prefetch = true;
  bool poison = false;
  // The caller's, or null.
  std::shared_ptr<Allocator> allocator = nullptr;
  int64_t max_skips = 20;
  double min_loss_scale = 0;
  bool trusts_writes = false;
  int state_bits = 32;
  Codec compress = Codec::kNone;

  // With `compress`, `place` sets these: whether any shard group is on several machines, whether
  // the replicas of any shard are, how many machines there are, and how many ranks this one has.
  bool compresses_weights = false;
  bool compresses_for_replicas = false;
  int machines = 1;
  int machine_ranks = 1;

  // What a stage means: into how many shards the state is cut, and whether every rank keeps whole
  // gradients and whole weights.
  int shard_count(int ranks) const {
    return stage == 0 ? 1 : shard_ranks > 0 ? shard_ranks : ranks;
  }
  bool keeps_gradients() const { return stage <= 1; }
  bool keeps_weights() const { return stage <= 2; }

  // Whether the activations may have the gradients' memory between the steps. That costs time, so
  // it is only for an engine that also saves memory by resharding.
  bool lends_idle_memory() const {
    return !keeps_weights() && std::ranges::count(reshards, true) > 0;
  }

  // Whether trained weights of a type have a correction as their master, and the type in which the
  // sums of their gradients are kept.
  bool is_corrected(Dtype weights) const { return state_bits == 8 && weights != Dtype::kF32; }
  Dtype sum_dtype(Dtype weights) const {
    return is_corrected(weights) ? Dtype::kBF16 : Dtype::kF32;
  }
  // The sums are all that a replica gets, so it would never step a parameter whose gradient is
  // small for its block if they were linear. They are companded, in 8 bits with either codec.
  Codec codec_for_replicas() const {
    return compresses_for_replicas ? Codec::kSquareRoot : Codec::kNone;
  }
  // How compressed weights travel: up to stage 2 as differences, and at stage 3 whole, in 8 bits.
  bool sends_differences() const { return compresses_weights && keeps_weights(); }
  bool gathers_encoded(const Param& param) const;

  // The number of the caller's units. It throws if there are more than parameters.
  size_t unit_count() const;
  // The *owner* of tied parameters is the first of them, and holds the storage of them all.
  size_t owner(size_t param) const { return params[param].tie.value_or(param); }
  // Whether the caller's own optimizer steps it.
  bool is_external(size_t param) const {
    return params[param].role == Role::kTrained &&
           groups[params[param].group].algorithm == Algorithm::kExternal;
  }
  // The parameters in the order in which their gradients are expected.
  std::vector<size_t> arrivals() const;
  // Throws if the caller has named a parameter that does not exist.
  const Param& checked_param(size_t param) const;

  // Checks everything, and works out ties and roles.
  void complete(int ranks);
  // Works out what `compress` applies to, which on one machine is nothing.
  void place(int ranks, int own_rank, const std::function<int(int rank)>& machine_of);
  // Everything that the ranks must agree on, a fact a line.
  std::vector<std::string> describe() const;
};

}  // namespace shardwise
