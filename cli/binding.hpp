// Binds the ranks of `shardwise run` to cores.
#pragma once

#include <cstddef>
#include <vector>

namespace shardwise::cli {

// Shares the cores that this process may use among its ranks: a run of neighbours each, with a
// core's hardware threads together. With more ranks than processors, none is bound.
class Binding {
 public:
  explicit Binding(int ranks);

  // Binds the calling process to the cores of `rank`.
  void apply(int rank) const;

 private:
  size_t ranks_;
  // Each is a core's processors, or a single one if there are more ranks than cores.
  std::vector<std::vector<int>> places_;
};

}  // namespace shardwise::cli
