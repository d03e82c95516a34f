// An anonymous file in which a process leaves its result for its parent. Unlike a pipe it takes any
// size with nobody reading.
#pragma once

#include "core/host/descriptor.hpp"

#include <string>

namespace shardwise::launch {

// Names a worker's report, so that a program that the worker executes finds it too.
constexpr const char* kReportVariable = "SHARDWISE_REPORT";

class Report {
 public:
  // Whether the process has failed for the loss of a peer, whether its text is complete, and
  // whether its function has returned.
  enum Flag : uint8_t { kLostPeer, kIsWritten, kHasReturned };

  Report();

  // Returns a path to the file, which is valid for as long as this process lives.
  std::string path() const;
  void set(Flag flag) const;
  bool has(Flag flag) const;
  // Writes the text, which is `head` and then `rest`. It is called once at most.
  void write(std::string_view head, std::string_view rest = {}) const;
  // Returns the text, which is empty until all of it has been written.
  std::string read() const;

 private:
  Descriptor file_;
};

}  // namespace shardwise::launch
