// How much of the machine a process may use.
#pragma once

#include <cstddef>
#include <string>

namespace shardwise {

constexpr int kMaxThreads = 1024;

// Returns the least CPU quota of this process's cgroups and of those above them, in whole cores.
// The CPU affinity does not show such a quota. `root` is the folder that has /proc and /sys.
int quota_cores(const std::string& root = "");

// Returns how many cores this process may run on, within its CPU quota.
int usable_cores();

// Returns SHARDWISE_THREADS, or this process's share of the cores among `local_size` ranks.
int default_threads(int local_size);

// Returns the part of the last-level cache that a process can count on.
size_t cache_bytes();

// Returns the bytes of the machine's memory and swap together.
size_t machine_memory();

// The bytes that this process could take now without swapping, within the limits of its cgroups.
// `root` is as for quota_cores.
size_t available_memory(const std::string& root = "");

}  // namespace shardwise
