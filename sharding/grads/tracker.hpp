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
  void set_used(size_t param, bool is_used) { uses_[config_.owner(param)] = is_used ? 1 : 0; }
  void end_pass();
  void end_step() { std::fill(uses_.begin(), uses_.end(), 0); }

  // Throws if the parameter was declared ready, and says which call would let it take more.
  void expect_not_ready(const char* call, size_t param, const char* remedy) const {
    if (!ready_[param]) return;
    out_of_order(call, config_.params[param].title(), " was declared ready in this pass: call ",
                 remedy, " first");
  }
  // Whether all of a unit's parameters are ready.
  bool is_complete(size_t unit) const {
    return ready_counts_[unit] == layout_.units()[unit].params.size();
  }
  // Whether the parameter's buffer holds a gradient.
  bool is_written(size_t param) const { return written_[layout_.placement(param).first_alias]; }
  // Whether it has had a gradient in this pass, under any name.
  bool is_given(size_t param) const { return given_[config_.owner(param)]; }
  // For each owner, 1 if it has had a gradient in this step, else 0.
  const std::vector<double>& uses() const { return uses_; }

  // How many parameters were declared ready in this pass.
  size_t ready_count() const { return declared_.size(); }
  // The parameters in the order in which they were declared ready, and then the rest as expected.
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
