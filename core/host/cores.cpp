// Reads the process's CPU affinity, its cgroups' quotas and the machine's memory.
#include "core/host/cores.hpp"

#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace shardwise {
namespace {

int cores_of(pid_t process) {
  cpu_set_t cores;
  return sched_getaffinity(process, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : get_nprocs();
}

// Returns the CPU quota of one cgroup, in whole cores. Cgroups version 2 has the quota and its
// period in one file. No limit is "max" there, and -1 in version 1.
int quota_of(const std::string& group) {
  long quota = 0;
  long period = 0;
  if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return kMaxThreads;
  return static_cast<int>(std::clamp<long>(quota / period, 1, kMaxThreads));
}

// Returns the least quota of the cgroup at `path` and of those above it. A container may have its
// own group mounted as `top`, so that the lower levels are missing.
int least_quota_from(const std::string& top, std::string path) {
  int cores = quota_of(top);
  for (; path.starts_with('/'); path.erase(path.rfind('/'))) {
    cores = std::min(cores, quota_of(top + path));
  }
  return cores;
}

}  // namespace

int quota_cores(const std::string& root) {
  const std::string top = root + "/sys/fs/cgroup";
  int cores = std::min(quota_of(top), quota_of(top + "/cpu"));
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 names no controllers.
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (controllers.empty()) cores = std::min(cores, least_quota_from(top, path));
    if (cat(",", controllers, ",").find(",cpu,") == std::string::npos) continue;
    cores = std::min({cores, least_quota_from(top + "/cpu", path),
                      least_quota_from(cat(top, "/", controllers), path)});
  }
  return cores;
}

int usable_cores() { return std::min(cores_of(0), quota_cores()); }

int default_threads(int local_size) {
  if (const auto threads = env_integer("SHARDWISE_THREADS", 1, kMaxThreads)) return *threads;
  // The job has its launcher's cores. A rank that is bound to fewer already has its share.
  const int job_cores = std::min(std::max(cores_of(getppid()), cores_of(0)), quota_cores());
  return std::clamp(job_cores / local_size, 1, usable_cores());
}

size_t cache_bytes() {
  // It is clamped, because some systems report no size, and a larger cache is shared by many cores.
  static const long bytes = std::clamp(sysconf(_SC_LEVEL3_CACHE_SIZE), 8L << 20, 32L << 20);
  return bytes;
}

size_t machine_memory() {
  struct sysinfo info {};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace shardwise
