// What an engine is made from: the model's parameters, and options.
#pragma once

#include <string>
#include <vector>

#include "kernels/optimizer.hpp"

namespace shardwise {

constexpr int kMaxDimensions = 32;
constexpr size_t kMaxNameBytes = 4096;

struct Param {
  std::string name;
  Dtype dtype = Dtype::kF32;
  std::vector<int64_t> shape;
  size_t group = 0;
  // The caller's own tensor, or null.
  void* data = nullptr;

  size_t count() const;
  std::string title() const { return cat("parameter \"", name, "\""); }
};

struct Config {
  std::vector<Param> params;
  std::vector<Optimizer> groups;
  int stage = 2;
  size_t bucket_bytes = 0;
  double norm_type = 2;
  bool write_back = false;

  // The stages are presets of these switches.
  int shard_count(int ranks) const { return stage == 0 ? 1 : ranks; }
  bool keeps_gradients() const { return stage <= 1; }

  void validate() const;
  // Everything that the ranks must agree on, a fact a line.
  std::vector<std::string> describe() const;
};

}  // namespace shardwise
