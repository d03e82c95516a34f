// Which gradients this rank has been given, and in which order.
#pragma once

#include "sharding/layout.hpp"

namespace shardwise {

class GradTracker {
 public:
  GradTracker(const Config& config, const Layout& layout);

  // Returns whether the parameter's buffer holds an earlier contribution.
  bool note_gradient(size_t param);
  void note_ready(size_t param);
  // A unit's parameters may get more gradients in this pass.
  void reopen(size_t unit);
  // A unit's buffers are empty.
  void note_reduced(size_t unit);
  void end_pass();
  void end_step() { std::fill(uses_.begin(), uses_.end(), 0); }

  bool is_ready(size_t param) const { return ready_[param]; }
  bool is_complete(size_t unit) const {
    return ready_counts_[unit] == layout_.units()[unit].params.size();
  }
  bool is_written(size_t param) const { return written_[layout_.placement(param).site]; }
  // Whether it has had a gradient in this pass, under any name.
  bool is_given(size_t param) const { return given_[config_.owner(param)]; }
  // For each owner, 1 if it has had a gradient in this step, else 0.
  const std::vector<double>& uses() const { return uses_; }

  // How many parameters were declared ready in this pass.
  size_t ready_count() const { return declared_.size(); }
  // Those in their order, and then the rest as they were expected.
  std::vector<size_t> order() const;

 private:
  const Config& config_;
  const Layout& layout_;
  std::vector<bool> ready_;
  std::vector<bool> written_;
  std::vector<bool> given_;
  std::vector<size_t> ready_counts_;
  std::vector<size_t> declared_;
  std::vector<double> uses_;
};

}  // namespace shardwise
