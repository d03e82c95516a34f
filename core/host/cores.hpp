// How much of the machine a process may use.
#pragma once

#include <cstddef>

namespace shardwise {

constexpr int kMaxThreads = 1024;

// The cores that this process may run on.
int usable_cores();

// SHARDWISE_THREADS, or this process's share of the cores among `local_size` ranks.
int default_threads(int local_size);

// The part of the last-level cache that a process can count on.
size_t cache_bytes();

// Memory and swap together.
size_t machine_memory();

}  // namespace shardwise
