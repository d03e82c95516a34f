// An anonymous file in which a process leaves its result for its parent, or a supervisor a text for
// its workers. Unlike a pipe it takes any size with nobody reading.
#pragma once

#include "core/host/descriptor.hpp"

#include <optional>
#include <string>

namespace shardwise::launch {

// Names a worker's report, so that a program that the worker executes finds it too.
constexpr const char* kReportVariable = "SHARDWISE_REPORT";

class Report {
 public:
  enum Flag : uint8_t {
    // The process has failed for the loss of a peer.
    kLostPeer,
    // Its text is complete.
    kIsWritten,
    // Its function has returned.
    kHasReturned,
    // It has looked for a state to resume from.
    kHasResumed,
    // It has learned that some rank was asked to stop.
    kWasAskedToStop
  };

  Report();
  // Opens the report whose path is in an environment variable. Returns nothing if there is none.
  static std::optional<Report> named_by(const char* variable);

  // Returns a path to the file, which is valid for as long as this process lives.
  std::string path() const;
  void set(Flag flag) const;
  bool has(Flag flag) const;
  // A number that grows as the process's training is kept. It is 0 until some has been.
  void set_progress(uint64_t progress) const;
  uint64_t progress() const;
  // Writes the text, which is `head` and then `rest`. It is called once at most.
  void write(std::string_view head, std::string_view rest = {}) const;
  // Returns the text, which is empty until all of it has been written.
  std::string read() const;

 private:
  explicit Report(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

// These write to this process's own report, if it has a supervisor.
void tell_supervisor(Report::Flag flag) noexcept;
void tell_supervisor_progress(uint64_t progress) noexcept;

}  // namespace shardwise::launch
