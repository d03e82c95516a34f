// Notices that all workers of a machine have hung. The ranks' own timeouts cannot, because they run
// only in a rank that waits for another.
//
// Workers show that they live by calling the library, or by reading, as for an upload. The
// processes that they have started count too. Workers that do neither are *silent*, and silent ones
// that do not compute either are *idle*.
//
// Silent workers that compute may be spinning, as a thread does that waits for a stuck GPU, or may
// be doing long work of the program's own. Nothing tells the two apart but time. So they are given
// longer than idle ones, and longer again after each such restart, until real work has its time.
#pragma once

#include "core/timeouts.hpp"
#include "launch/descendants.hpp"
#include "launch/workers.hpp"

namespace shardwise::launch {

class StallWatch {
 public:
  // Looks at the workers if that is due, and returns whether they have stalled. That is never so
  // before they have resumed or saved. Spinning counts only if the job `may_restart`, since a guess
  // must not end it.
  bool is_stalled(const Workers& workers, bool may_restart);
  // Returns the failure of a job whose machines have all stalled.
  Outcome failure(double timeout) const;
  // Begins to watch the workers of another attempt.
  void reset();

 private:
  // For how long the workers have used no more than hung ones may.
  struct Spell {
    // Adds the time since the last look if they still have, and else begins anew.
    void extend(const std::optional<Usage>& now, const Usage& allowed, double elapsed);

    double seconds = 0;
    std::optional<Usage> at_start;
  };

  Stopwatch since_look_;
  Spell idle_;
  Spell silent_;
  // How many times the timeout silent workers are given, and whether they have used that up.
  double spin_timeouts_ = timeouts::kSpinTimeouts;
  bool is_spinning_ = false;
};

}  // namespace shardwise::launch
