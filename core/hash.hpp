// The hash by which ranks compare text.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardwise {

// Returns the 64-bit FNV-1a hash of `text`, which is the same in every process and build.
constexpr uint64_t fingerprint(std::string_view text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char c : text) hash = (hash ^ static_cast<uint8_t>(c)) * 0x100000001B3;
  return hash;
}

}  // namespace shardwise
