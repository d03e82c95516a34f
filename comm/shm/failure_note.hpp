#pragma once

#include <algorithm>

#include "core/error.hpp"

namespace shardwise::shm {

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

}  // namespace shardwise::shm
