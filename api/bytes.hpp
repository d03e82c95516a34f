// Strings of bytes that cross the C API, in either direction.
#pragma once

#include <memory>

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

// An sw_bytes result, for which the caller may pass NULL. Its handle is allocated before the work,
// so that a lack of memory cannot lose work that is done.
class BytesResult {
 public:
  BytesResult(sw_bytes** result, const char* name) : result_(result) {
    if (result == nullptr) return;
    cleared(result, name);
    bytes_ = std::make_unique<sw_bytes>();
  }

  void hand_over(std::string value) {
    if (bytes_ == nullptr) return;
    bytes_->value = std::move(value);
    *result_ = bytes_.release();
  }

 private:
  sw_bytes** result_;
  std::unique_ptr<sw_bytes> bytes_;
};

inline std::string_view to_view(const void* data, size_t bytes) {
  require(data != nullptr || bytes == 0, "data is NULL");
  require(bytes <= kMaxCount, bytes, " bytes are past the limit of 2^56");
  return {static_cast<const char*>(data), bytes};
}

}  // namespace shardwise
