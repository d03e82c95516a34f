// The linker sends the library's questions about machines here: see --wrap in tests/CMakeLists.txt,
// which has the same mangled names.
#include "tests/support/pretended_machines.hpp"

#include <cstdint>
#include <vector>

namespace shardwise::test {

using MachineIds = std::vector<uint64_t>;

uint64_t real_this_machine() asm("__real__ZN9shardwise3net12this_machineEv");
uint64_t wrapped_this_machine() asm("__wrap__ZN9shardwise3net12this_machineEv");
bool real_needs_ip(const MachineIds& ids) asm(
    "__real__ZN9shardwise3net8needs_ipERKSt6vectorImSaImEE");
bool wrapped_needs_ip(const MachineIds& ids) asm(
    "__wrap__ZN9shardwise3net8needs_ipERKSt6vectorImSaImEE");

uint64_t wrapped_this_machine() { return real_this_machine() + pretended_machine.value_or(0); }

bool wrapped_needs_ip(const MachineIds& ids) { return !pretended_machine && real_needs_ip(ids); }

}  // namespace shardwise::test
