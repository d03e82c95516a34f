// What the supervisors of a job tell each other.
//
// A job is a series of *attempts*. In each, some machines start workers, and supervise them until
// all have ended. Every supervisor sends its whole *status* to all others whenever that changes,
// and there are no other messages. So a supervisor that was cut off for a while, or is new, learns
// all that it needs from the next status of each.
#pragma once

#include <memory>
#include <vector>

#include "launch/spawn.hpp"
#include "net/token.hpp"

namespace shardwise::launch {

// One launcher of a job.
struct Member {
  int machine = 0;
  // How many launchers have had that machine's number before this one.
  int incarnation = 0;
  int workers = 0;

  bool operator==(const Member&) const = default;
};

// What one supervisor knows of another, or of itself.
struct Contact {
  Member member;
  // Where its link and its snapshot store listen.
  net::Address address;
  // A port of that machine for rank 0 to listen at.
  int port = 0;
  // 1 if the supervisor that tells this hears from it, and else 0.
  int is_heard = 0;
};

// What a new launcher must know to reach the members of a running job. See membership.hpp.
struct Invitation {
  std::string pack() const;
  // Throws unless `bytes` are an invitation to a job of so many machines.
  static Invitation unpack(std::string_view bytes, int machines);

  // The random text from which the job's tokens derive.
  net::Token key;
  // The address at which the sender finds the master.
  net::Address master;
  // By machine.
  std::vector<Contact> contacts;
};

// Why an attempt has ended on a machine.
struct Ending {
  enum Cause : uint8_t {
    kNone,
    // All its workers have exited with status 0, and those of the other machines have returned.
    kFinished,
    kFailure,
    kLostMachine,
    // A launcher has got a signal that ends it.
    kSignal,
    // Nothing is wrong, but the machines are to form another attempt.
    kReforming
  };

  Cause cause = kNone;
  Outcome outcome = {.exit_status = 0};
};

// What a machine's workers have reported in an attempt.
struct Progress {
  // As Report::progress.
  uint64_t kept = 0;
  bool has_resumed = false;
  bool was_asked_to_stop = false;
  // Whether they have run for timeouts::kLongAttempt.
  bool has_run_long = false;
};

// What the job has been through before an attempt.
struct History {
  int restarts = 0;
  // The latest Progress::kept of any attempt.
  uint64_t kept = 0;
  // How many attempts in a row have failed in the same way at that point, and the first of them.
  int repeats = 0;
  Outcome first_failure;
  // Set once the job is to end, with this outcome. Its snapshots may have yet to be written.
  std::optional<Outcome> verdict;
  // A sentence that follows the verdict's message.
  std::string remark;
};

struct Attempt {
  // kEnd has no workers: the members return the verdict.
  enum class Task : uint8_t { kTrain, kWriteSnapshots, kEnd };

  bool is(const Attempt& other) const { return number == other.number && leader == other.leader; }
  bool names(const Member& member) const;
  int ranks() const;

  // From 1 on. A launcher that has yet to take part in any attempt has 0.
  int number = 0;
  // The machine that has proposed it.
  int leader = 0;
  Task task = Task::kTrain;
  // In the order of their machines, and of their ranks.
  std::vector<Member> members;
  History history;
  // Why there is another attempt, for the log.
  std::string reason;
};

// The members of an attempt to train. They decide by vote who may train next.
struct Electorate {
  int attempt = 0;
  // Whether all its members are known to have accepted it.
  bool is_confirmed = false;
  std::vector<Member> members;
};

struct MachineStatus {
  enum class Phase : uint8_t {
    // It has no workers, and waits for the next attempt.
    kIdle,
    // It has accepted `attempt`, and waits for the other members to do so.
    kReady,
    kRunning,
    // Its workers have returned, and wait at the end barrier.
    kDone,
    kStopping
  };

  std::string pack() const;
  // Throws unless `bytes` are the status of a job of so many machines.
  static MachineStatus unpack(std::string_view bytes, int machines);

  Member member;
  Phase phase = Phase::kIdle;
  // The latest attempt that it has accepted, how that has ended, and what it has achieved.
  Attempt attempt;
  Ending ending;
  Progress progress;
  // The signal that tells this launcher to end, or 0.
  int stop_signal = 0;
  bool holds_snapshots = false;
  // As StallWatch::is_stalled.
  bool is_stalled = false;
  // The latest confirmed electorate that it was in, and those that it has accepted since.
  std::vector<Electorate> electorates;
  // By machine.
  std::vector<Contact> contacts;
};

// Another machine, or this one, as a supervisor sees it now.
struct Peer {
  Member member;
  // The last status that it has sent, or null.
  std::shared_ptr<const MachineStatus> status = nullptr;
  // Why it is not heard, in words that can follow "the launcher of machine 2". Empty if it is.
  std::string loss = {};
  // Whether it is known to have ended, and is not merely out of reach.
  bool has_ended = false;

  bool is_heard() const { return loss.empty(); }
};

// By machine.
using View = std::vector<Peer>;

// A shell reports death by a signal as this plus the signal's number.
constexpr int kSignalBase = 128;
std::string name_signal(int signal);

// The outcomes of a job that has lost a launcher, and of one whose launcher has got a signal.
Outcome launcher_lost(int machine, std::string_view reason);
Outcome interrupted_by(int signal, int machine, int machines);

}  // namespace shardwise::launch
