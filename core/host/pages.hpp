// The pages behind the host's memory: giving them back to the system, and taking them again.
#pragma once

#include "core/buffer.hpp"

namespace shardwise {

constexpr size_t kHugePage = size_t{2} << 20;

size_t page_bytes();
// The huge pages that lie wholly in a range, as bytes. There may be none.
Buffer huge_pages_in(Buffer range);

// These take whole pages. The addresses stay valid, and read as zeros afterwards. Shared pages go
// for every process that maps them. The system may refuse, as it does for locked memory.
void give_back_private_pages(Buffer pages);
void give_back_shared_pages(Buffer pages);

// These ask for the pages of shared memory, whose faults would get small ones, one at a time. They
// change no value, and the system may ignore them.
void take_shared_huge_pages(Buffer pages);
void take_small_pages(Buffer pages);

// The bytes of this process's resident pages that are neither shared nor a file's.
size_t private_resident_bytes();

}  // namespace shardwise
