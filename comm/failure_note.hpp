// Errors in a form that can pass between processes.
#pragma once

#include <algorithm>

#include "core/error.hpp"

namespace shardwise {

// Shortens a user's message to fit in an error. It keeps both ends, since the cause may be at
// either, as in a traceback.
inline std::string abridged(std::string_view text) {
  constexpr size_t kEach = 700;
  if (text.size() <= 2 * kEach) return std::string(text);
  const auto boundary = [&](size_t at) {  // The next start of a UTF-8 character.
    for (int left = 3; left > 0 && (text[at] & 0xC0) == 0x80; --left) ++at;
    return at;
  };
  return cat(text.substr(0, boundary(kEach)), " [...] ",
             text.substr(boundary(text.size() - kEach)));
}

// An Error as plain bytes, for shared memory or a socket. A status of 0 means no error.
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
