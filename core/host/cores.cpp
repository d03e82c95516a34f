#include "core/host/cores.hpp"

#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/environment.hpp"

namespace shardwise {
namespace {

int cores_of(pid_t process) {
  cpu_set_t cores;
  return sched_getaffinity(process, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : get_nprocs();
}

// A container's CPU limit leaves every core visible.
int quota_cores() {
  std::ifstream limits("/sys/fs/cgroup/cpu.max");
  long quota = 0;
  long period = 0;
  if (!(limits >> quota >> period) || period <= 0) return kMaxThreads;
  return static_cast<int>(std::clamp<long>(quota / period, 1, kMaxThreads));
}

}  // namespace

int usable_cores() { return std::min(cores_of(0), quota_cores()); }

int default_threads(int local_size) {
  if (const auto threads = env_integer("SHARDWISE_THREADS", 1, kMaxThreads)) return *threads;
  // The job has its launcher's cores. A rank that is bound to fewer already has its share.
  const int job_cores = std::min(std::max(cores_of(getppid()), cores_of(0)), quota_cores());
  return std::clamp(job_cores / local_size, 1, usable_cores());
}

size_t cache_bytes() {
  // Some systems do not say, and a larger cache is shared by many more cores.
  static const long bytes = std::clamp(sysconf(_SC_LEVEL3_CACHE_SIZE), 8L << 20, 32L << 20);
  return bytes;
}

size_t machine_memory() {
  struct sysinfo info {};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace shardwise
