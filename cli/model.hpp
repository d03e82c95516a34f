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

// So many parameters, in equal units of eight equal tensors.
std::vector<Tensor> even_model(int64_t total, size_t units);

// From the headers of the files. Tensors whose names agree up to their first number, as the layers
// of a transformer do, share a unit; so do the others of one module.
std::vector<Tensor> read_model(const std::vector<std::string>& paths);

}  // namespace shardwise::cli
