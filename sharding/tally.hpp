// The one small all-reduce between the two passes, and the verdict that follows from it. All of it
// stays on the device.
#pragma once

#include "sharding/reducer.hpp"

namespace shardwise {

class Tally {
 public:
  Tally(const Config& config, const Mesh& mesh);

  // Collective.
  void take(Reducer& reducer, Stream stream);
  const Verdict* judge(const Clipping& clipping, Stream stream);

  const Verdict* verdict() const { return verdict_.data<Verdict>(); }
  // For each parameter, how many ranks had a gradient for it.
  const double* uses() const { return weight(totals_) + 1; }

 private:
  // The array is the norm of each rank, the weight, and the uses. A rank's norm is added only to
  // the zeros of the others, so the sum is exact in any order, for any kind of norm.
  double* weight(const Memory& array) const { return array.data<double>() + mesh_.all().size(); }

  const Mesh& mesh_;
  double norm_type_;
  Memory own_;
  Memory totals_;
  Memory norm_;
  Memory verdict_;
  // What own_ has from the weight on. It rarely changes.
  std::vector<double> uploaded_;
};

}  // namespace shardwise
