// The tensors of a model, as far as a plan needs them.
#pragma once

#include <string>
#include <vector>

#include "shardwise/shardwise.h"

namespace shardwise::cli {

struct Tensor {
  std::string name;
  sw_dtype dtype;
  sw_role role;
  std::vector<int64_t> shape;
  size_t unit;
  std::string tied_to = {};
};

// Returns a model of `total` elements, in equal units of eight equal tensors.
std::vector<Tensor> even_model(int64_t total, size_t units);

// Reads a model from its files' headers. Tensors share a unit if their names agree up to their
// first number, as those of a transformer's layer do. Tensors with no number share a unit with the
// others of their module.
std::vector<Tensor> read_model(const std::vector<std::string>& paths);

}  // namespace shardwise::cli
