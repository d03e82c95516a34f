// The frames that go over a socket. No I/O is done here.
#pragma once

#include <cstring>
#include <optional>
#include <span>

#include "core/error.hpp"

namespace shardwise::net {

struct Frame {
  // Type 0 is the network's own.
  uint8_t type = 0;
  std::string body;
};

// What comes before a body.
constexpr size_t kHeaderBytes = 8;
std::string header_of(const Frame& frame);

// Turns a connection's bytes into frames. Its memory grows with the bytes that have come, not with
// what a header claims.
class FrameParser {
 public:
  explicit FrameParser(size_t max_body) : max_body_(max_body) {}
  void set_max_body(size_t bytes) { max_body_ = bytes; }

  // Where the next bytes go. Never empty.
  std::span<char> room();
  // After `bytes` were put there. Throws if they are not valid, and must not be used after that.
  std::optional<Frame> advance(size_t bytes);

 private:
  enum class Part : uint8_t { kHeader, kBody };

  void expect(Part part, size_t bytes);

  size_t max_body_;
  Part part_ = Part::kHeader;
  size_t wanted_ = kHeaderBytes;
  size_t filled_ = 0;
  uint8_t type_ = 0;
  std::string bytes_;
};

// A body is plain values, and texts after their lengths. All machines of a job are little-endian.
template <class T>
void pack_one(std::string& body, const T& value) {
  if constexpr (std::is_convertible_v<T, std::string_view>) {
    pack_one(body, uint64_t{std::string_view(value).size()});
    body += value;
  } else {
    static_assert(std::is_trivially_copyable_v<T> && std::endian::native == std::endian::little);
    body.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

template <class... Values>
std::string pack(const Values&... values) {
  std::string body;
  (pack_one(body, values), ...);
  return body;
}

class Unpacker {
 public:
  explicit Unpacker(std::string_view body) : rest_(body) {}

  template <class T>
  T take() {
    T value{};
    std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view text() { return bytes(take<uint64_t>()); }
  // One of the library's errors.
  Status status() {
    const auto status = take<Status>();
    require((status >= Status::kArgument && status <= Status::kDiverged) ||
                (status >= Status::kMismatch && status <= Status::kSystem),
            "its status is unknown");
    return status;
  }

 private:
  std::string_view bytes(size_t count) {
    require(count <= rest_.size(), "it ends too soon");
    const std::string_view first = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return first;
  }

  std::string_view rest_;
};

template <class T>
std::span<std::byte> bytes_of(T& message) {
  return std::as_writable_bytes(std::span(&message, 1));
}

}  // namespace shardwise::net
