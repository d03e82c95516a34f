// Reads the machine's cores from sysfs, and sets a rank's affinity.
#include "binding.hpp"

#include <sched.h>

#include <fstream>
#include <map>
#include <string>

namespace shardwise::cli {
namespace {

int topology(int processor, const char* name, int otherwise) {
  std::ifstream file("/sys/devices/system/cpu/cpu" + std::to_string(processor) + "/topology/" +
                     name);
  int value = 0;
  return file >> value ? value : otherwise;
}

}  // namespace

Binding::Binding(int ranks) : ranks_(ranks) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  // A core goes by its package and its first processor.
  std::map<std::pair<int, int>, std::vector<int>> cores;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (!CPU_ISSET(processor, &allowed)) continue;
    cores[{topology(processor, "physical_package_id", 0),
           topology(processor, "thread_siblings_list", processor)}]
        .push_back(processor);
  }
  for (const auto& [name, processors] : cores) {
    if (cores.size() >= ranks_) {
      places_.push_back(processors);
    } else {
      for (const int processor : processors) places_.push_back({processor});
    }
  }
}

void Binding::apply(int rank) const {
  if (places_.size() < ranks_) return;
  cpu_set_t own;
  CPU_ZERO(&own);
  for (size_t i = rank * places_.size() / ranks_; i < (rank + 1) * places_.size() / ranks_; ++i) {
    for (const int processor : places_[i]) CPU_SET(processor, &own);
  }
  sched_setaffinity(0, sizeof own, &own);
}

}  // namespace shardwise::cli
