// An anonymous file in which a process leaves word for its parent. Unlike a pipe it takes any size
// with nobody reading.
#pragma once

#include "core/host/descriptor.hpp"

#include <string>

namespace shardwise::launch {

// Names a worker's report, so that a program that the worker executes finds it too.
constexpr const char* kReportVariable = "SHARDWISE_REPORT";

class Report {
 public:
  enum Flag : uint8_t { kLostPeer, kIsWritten, kHasReturned };

  Report();

  // For as long as this process lives.
  std::string path() const;
  void set(Flag flag) const;
  bool has(Flag flag) const;
  // Once.
  void write(std::string_view head, std::string_view rest = {}) const;
  // Empty until it is written.
  std::string read() const;

 private:
  Descriptor file_;
};

}  // namespace shardwise::launch
