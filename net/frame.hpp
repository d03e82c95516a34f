// The frames that go over a socket. No I/O is done here.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "core/error.hpp"

namespace shardwise::net {

// Appends a value to a body: a text after its length, and anything else as its bytes. All machines
// of a job are little-endian.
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

// A list of plain values goes as the text of their bytes.
template <class T>
void pack_one(std::string& body, const std::vector<T>& values) {
  static_assert(std::is_trivially_copyable_v<T>);
  pack_one(body, std::string_view(reinterpret_cast<const char*>(values.data()),
                                  values.size() * sizeof(T)));
}

template <class... Values>
std::string pack(const Values&... values) {
  std::string body;
  (pack_one(body, values), ...);
  return body;
}

struct Frame {
  // Makes a frame whose body is `values`, packed.
  static Frame of(uint8_t type, const auto&... values) {
    return {.type = type, .body = pack(values...)};
  }

  // Type 0 is the handshake's. Each service defines the others for itself.
  uint8_t type = 0;
  std::string body;
};

// On the socket a header comes before each body, with the frame's type and the body's length.
constexpr size_t kHeaderBytes = 8;
std::string header_of(const Frame& frame);

// Turns a connection's bytes into frames. Its memory grows with the bytes that have come, not with
// what a header claims.
class FrameParser {
 public:
  explicit FrameParser(size_t max_body) : max_body_(max_body) {}
  void set_max_body(size_t bytes) { max_body_ = bytes; }

  // Returns the memory that the next bytes are to be read into. It is never empty.
  std::span<char> room();
  // Takes the `bytes` that were read into `room`, and returns the frame that they complete, if any.
  // Throws if they are not valid, and the parser must not be used after that.
  std::optional<Frame> advance(size_t bytes);

 private:
  size_t max_body_;
  bool is_in_body_ = false;
  size_t wanted_ = kHeaderBytes;
  size_t filled_ = 0;
  uint8_t type_ = 0;
  std::string bytes_;
};

// Reads the values that `pack` has written, in order. Throws if the body ends too soon.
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
  template <class T>
  std::vector<T> list() {
    std::vector<T> values;
    for (Unpacker items(text()); !items.is_at_end();) values.push_back(items.take<T>());
    return values;
  }
  bool is_at_end() const { return rest_.empty(); }
  // Reads a status, and throws unless it is one of the library's errors.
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

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace shardwise::net
