#pragma once

#include "api/boundary.hpp"

struct sw_bytes {
  std::string value;
};

namespace shardwise {

// Calls a caller's function that fills an sw_bytes, and moves what it leaves to `result`.
template <class Call>
int filling(std::string& result, const Call& call) {
  sw_bytes bytes;
  const int status = call(&bytes);
  result = std::move(bytes.value);
  return status;
}

// These two are for a result that the caller need not want.
inline void clear(sw_bytes** result, const char* name) {
  if (result != nullptr) cleared(result, name);
}
inline void hand_over(std::string value, sw_bytes** result) {
  if (result != nullptr) *result = new sw_bytes{std::move(value)};
}

inline std::string_view to_view(const void* data, size_t bytes) {
  require(data != nullptr || bytes == 0, "data is NULL");
  require(bytes <= kMaxCount, bytes, " bytes are past the limit of 2^56");
  return {static_cast<const char*>(data), bytes};
}

}  // namespace shardwise
