// An anonymous file in which a process leaves its result for its parent, or a supervisor a text for
// its workers. Unlike a pipe it takes any size with nobody reading.
#pragma once

#include "core/host/descriptor.hpp"

#include <atomic>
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
    kWasAskedToStop,
    // It has resumed or saved, so it can go on after a restart. It is then watched for a stall.
    kIsWatched,
    // It has called the library since this flag was last cleared.
    kShowsLife
  };

  Report();
  // Opens the report whose path is in an environment variable. Returns nothing if there is none.
  static std::optional<Report> named_by(const char* variable);

  // Returns a path to the file, which is valid for as long as this process lives.
  std::string path() const;
  void set(Flag flag) const;
  void clear(Flag flag) const;
  bool has(Flag flag) const;
  // Returns the flag's byte, which stays mapped for the life of the process.
  std::atomic<char>& map(Flag flag) const;
  // The longest timeout of any communicator that the process has made, in seconds.
  void set_timeout(double seconds) const;
  double timeout() const;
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
void tell_supervisor_timeout(double seconds) noexcept;
void tell_supervisor_to_watch() noexcept;
// Sets kShowsLife once the process is watched. It makes no system call.
void show_life() noexcept;

}  // namespace shardwise::launch
