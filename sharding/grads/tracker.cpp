#include "sharding/grads/tracker.hpp"

#include <algorithm>

namespace shardwise {

GradTracker::GradTracker(const Config& config, const Layout& layout)
    : config_(config),
      layout_(layout),
      ready_(layout.param_count()),
      written_(layout.param_count()),
      given_(layout.param_count()),
      ready_counts_(layout.units().size()),
      uses_(layout.param_count()) {}

bool GradTracker::note_gradient(size_t param) {
  const bool earlier = is_written(param);
  written_[layout_.placement(param).first_alias] = true;
  given_[config_.owner(param)] = true;
  uses_[config_.owner(param)] = 1;
  return earlier;
}

void GradTracker::note_ready(size_t param) {
  declared_.push_back(param);
  ready_[param] = true;
  ++ready_counts_[layout_.placement(param).unit];
}

void GradTracker::reopen(size_t unit) {
  for (const size_t param : layout_.units()[unit].params) ready_[param] = false;
  ready_counts_[unit] = 0;
}

void GradTracker::note_reduced(size_t unit) {
  for (const size_t param : layout_.units()[unit].params) written_[param] = false;
}

void GradTracker::end_pass() {
  for (size_t unit = 0; unit < ready_counts_.size(); ++unit) reopen(unit);
  std::fill(given_.begin(), given_.end(), false);
  declared_.clear();
}

std::vector<size_t> GradTracker::order() const {
  std::vector<size_t> order = declared_;
  for (const size_t param : config_.arrivals()) {
    if (!ready_[param]) order.push_back(param);
  }
  return order;
}

}  // namespace shardwise
