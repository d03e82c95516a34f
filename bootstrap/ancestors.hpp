// Tells which of two nested launchers is the inner one, by the processes above this one.
#pragma once

namespace shardwise::bootstrap {

// Whether the cluster's launcher that has set the variable `inner` was itself started with the
// variable `outer`, as this process has it. It is false if /proc does not show that.
bool is_set_inside(const char* inner, const char* outer);

}  // namespace shardwise::bootstrap
