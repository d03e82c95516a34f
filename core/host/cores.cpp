// Reads the process's CPU affinity, its cgroups' quotas and the machine's memory.
#include "core/host/cores.hpp"

#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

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

// Returns the folders that may describe this process's cgroups of one controller, and the groups
// above them. A container may have its own group mounted at the top, without the lower levels.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  const std::string top = root + "/sys/fs/cgroup";
  std::vector<std::string> folders = {top, cat(top, "/", controller)};
  const auto add_levels = [&](const std::string& mount, std::string path) {
    folders.push_back(mount);
    for (; path.starts_with('/'); path.erase(path.rfind('/'))) folders.push_back(mount + path);
  };
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 names no controllers.
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (controllers.empty()) add_levels(top, path);
    if (cat(",", controllers, ",").find(cat(",", controller, ",")) == std::string::npos) continue;
    add_levels(cat(top, "/", controller), path);
    add_levels(cat(top, "/", controllers), path);
  }
  return folders;
}

// Returns the number after `key` in a file whose lines each start with a key, or else 0.
size_t value_in(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) break;
  }
  return value;
}

// Returns how much more memory one cgroup may take, if it gives up its cached files.
size_t room_in(const std::string& group) {
  size_t limit = 0;
  size_t used = 0;
  const char* prefix = "";
  if (std::ifstream(group + "/memory.max") >> limit) {
    std::ifstream(group + "/memory.current") >> used;
  } else if (std::ifstream(group + "/memory.limit_in_bytes") >> limit) {
    std::ifstream(group + "/memory.usage_in_bytes") >> used;
    prefix = "total_";
  } else {
    return SIZE_MAX;
  }
  for (const char* cached : {"active_file", "inactive_file"}) {
    used -= std::min(used, value_in(group + "/memory.stat", cat(prefix, cached)));
  }
  return limit - std::min(limit, used);
}

}  // namespace

int quota_cores(const std::string& root) {
  int cores = kMaxThreads;
  for (const std::string& group : cgroup_folders(root, "cpu")) {
    cores = std::min(cores, quota_of(group));
  }
  return cores;
}

size_t available_memory(const std::string& root) {
  size_t bytes = value_in(root + "/proc/meminfo", "MemAvailable:") << 10;
  for (const std::string& group : cgroup_folders(root, "memory")) {
    bytes = std::min(bytes, room_in(group));
  }
  return bytes;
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
