// Reading another process's ordinary memory, in one copy, where the kernel allows it.
#pragma once

#include <sys/uio.h>

#include <cstdint>

namespace shardwise::shm {

// Copies from another process. Both are identified as in RankSlot::process. Returns false if it
// cannot be done, as under Yama or seccomp, across PID namespaces, or for memory that a device has
// mapped.
inline bool read_remote(uint64_t own_process, uint64_t process, const void* from, void* to,
                        size_t bytes) {
  if (process >> 32 != own_process >> 32) return false;
  for (size_t done = 0; done < bytes;) {
    const iovec local{static_cast<char*>(to) + done, bytes - done};
    const iovec remote{static_cast<char*>(const_cast<void*>(from)) + done, bytes - done};
    const ssize_t got = process_vm_readv(static_cast<pid_t>(process), &local, 1, &remote, 1, 0);
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

}  // namespace shardwise::shm
