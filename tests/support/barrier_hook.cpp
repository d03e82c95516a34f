// The linker sends the library's calls of the shared-memory barrier here: see --wrap in
// tests/CMakeLists.txt, which has the same mangled name.
#include "tests/support/barrier_hook.hpp"

namespace shardwise::test {

void real_barrier(void* group) asm("__real__ZN9shardwise3shm5Group7barrierEv");
void wrapped_barrier(void* group) asm("__wrap__ZN9shardwise3shm5Group7barrierEv");

void wrapped_barrier(void* group) {
  real_barrier(group);
  if (after_barrier != nullptr) after_barrier();
}

}  // namespace shardwise::test
