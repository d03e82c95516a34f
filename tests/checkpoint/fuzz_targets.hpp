// The readers of untrusted bytes. Each returns whether it accepted them, and aborts if it accepted
// what later code could not rely on.
#pragma once

#include <string_view>

namespace shardwise::test {

bool fuzz_safetensors(std::string_view bytes);
bool fuzz_manifest(std::string_view bytes);
bool fuzz_index(std::string_view bytes);

}  // namespace shardwise::test
