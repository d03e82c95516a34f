// Lets a test act each time that its process leaves the shared-memory barrier, which is inside a
// call of the library: to lag behind the other ranks there, to stop, or to count.
#pragma once

namespace shardwise::test {

inline void (*after_barrier)() = nullptr;

}  // namespace shardwise::test
