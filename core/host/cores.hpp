// How much of the machine a process may use.
#pragma once

#include <cstddef>
#include <string>

namespace shardwise {

constexpr int kMaxThreads = 1024;

// The least CPU quota of this process's cgroups and of those above them, in whole cores. A quota
// leaves every core visible. /proc and /sys are looked for in `root`.
int quota_cores(const std::string& root = "");

// The cores that this process may run on, within that quota.
int usable_cores();

// SHARDWISE_THREADS, or this process's share of the cores among `local_size` ranks.
int default_threads(int local_size);

// The part of the last-level cache that a process can count on.
size_t cache_bytes();

// Memory and swap together.
size_t machine_memory();

}  // namespace shardwise
