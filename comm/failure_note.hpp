#pragma once

#include <algorithm>

#include "core/error.hpp"

namespace shardwise {

// A user's message, cut to fit in an error. Its cause may be at either end, as in a traceback.
inline std::string abridged(std::string_view text) {
  constexpr size_t kEach = 700;
  if (text.size() <= 2 * kEach) return std::string(text);
  const auto boundary = [&](size_t at) {  // Between the characters of UTF-8.
    for (int left = 3; left > 0 && (text[at] & 0xC0) == 0x80; --left) ++at;
    return at;
  };
  return cat(text.substr(0, boundary(kEach)), " [...] ",
             text.substr(boundary(text.size() - kEach)));
}

// An error in a form that can pass between processes.
struct FailureNote {
  Status status{};
  std::array<char, 1020> text{};

  static FailureNote of(Status status, const std::string& message) {
    FailureNote note{status};
    message.copy(note.text.data(), note.text.size() - 1);
    return note;
  }
  Error error() const {
    return {status, std::string(text.begin(), std::find(text.begin(), text.end(), '\0'))};
  }
};

}  // namespace shardwise
