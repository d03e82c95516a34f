// Every deadline, grace period and polling interval of a wait for another rank or process, and the
// order that they must keep. All are in seconds. The static_asserts at the end enforce the order.
//
// The user sets one number, the communicator's timeout T. Several layers may wait for the same late
// rank, and the error that the user sees is that of the first to give up. So the layer that can
// explain the most gives up first:
//
//   T                        A wait on the host, which names the call and the late ranks. Across
//                            machines it first asks them, in two rounds, and then tells them.
//   T + kWatchdogExtra       The watchdog and a wait for NCCL, which know only the call.
//   T + kP2pKernelExtra      A p2p kernel, which knows only the peer.
//   T + kSocketExtra         TCP, which knows only that a connection is dead.
//   T + kStallExtra          The supervisors, which know only that no rank does anything.
//
// While a job forms, only rank 0 knows who is missing. It gives up at T, and the other ranks at
// T + kJoinExtra, so that they hear its explanation.
//
// A dead rank is noticed long before T, at the next poll. Each polling interval is therefore
// shorter than the grace period or head start within which its loop must act.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

namespace shardwise {

using Seconds = std::chrono::duration<double>;

inline void sleep_seconds(double seconds) { std::this_thread::sleep_for(Seconds(seconds)); }

// A polling interval that grows with the wait: a short wait ends promptly, and a long one is cheap.
struct Backoff {
  // The interval is this fraction of the time waited so far, within the two bounds.
  double fraction;
  double shortest;
  double longest;

  double interval(double waited) const { return std::clamp(waited * fraction, shortest, longest); }
  void sleep(double waited) const { sleep_seconds(interval(waited)); }
};

namespace timeouts {

// ---- Any wait for other ranks ----

// T, if neither the program nor SHARDWISE_TIMEOUT gives one.
constexpr double kDefault = 600;
// How often a blocked thread checks for an interrupt, such as Ctrl-C.
constexpr double kInterruptPoll = 0.05;
// How long a wait outlasts a peer's death. The peer may have done its part and exited just before
// this rank's part is done.
constexpr double kPeerExitGrace = 0.5;
// How long a leaving rank waits for its sends before it listens for offers from every rank.
constexpr double kLeaverListens = 0.5;

// ---- Forming a job (bootstrap/, comm/shm/rendezvous.cpp) ----

// How much longer than T a rank waits for rank 0's answer, or for torchrun's store.
constexpr double kJoinExtra = 1;
// How often a rank asks a store or a wire whether the others have joined.
constexpr Backoff kJoinPoll{.fraction = 0.1, .shortest = 100e-6, .longest = 0.1};
// How long UCX has to carry its first message, if half of T is longer.
constexpr double kUcxSelfCheck = 10;
// How long rank 0 tries to send a failed rendezvous's error over a wire.
constexpr double kJoinFailureFlush = 1;
// How long one connect, send or receive on the socket to torchrun's store may block.
constexpr double kStoreSocketPoll = 0.05;
// The first and the longest pause between attempts to connect to rank 0's local socket. Each pause
// is twice the one before.
constexpr double kLocalConnectFirstRetry = 100e-6;
constexpr double kLocalConnectLongestRetry = 0.02;
// How long rank 0 listens to new local ranks alone, before it also watches those that have joined.
constexpr double kLocalJoinBurst = 0.01;

// ---- Shared memory (comm/shm/) ----

// How long a waiting rank yields its core before it sleeps on the futex.
constexpr double kShmYield = 300e-6;
// How often a sleeping rank wakes to look for dead ranks.
constexpr double kShmPoll = 0.05;
// How long a collective may go on after a rank has failed in a later one.
constexpr double kShmFinishGrace = 0.5;
// How long a rank waits for another to write the first failure, before it writes its own instead.
constexpr double kShmFailureWrite = 1;

// ---- Between machines (comm/multinode/, comm/mpi/, comm/ucx/, comm/wire.hpp) ----

// How long a wait for a wire's messages yields its core, and how often it tests them after that.
constexpr double kWireYield = 1e-3;
constexpr Backoff kWirePoll{.fraction = 0.05, .shortest = 0, .longest = 1e-3};
// How long a wait for UCX's messages yields its core, once nothing moves, before it sleeps.
constexpr double kUcxYield = 200e-6;
// How long no caller drives UCX before the progress thread does.
constexpr double kUcxTakeOver = 1e-3;
// How long a failure that UCX reports waits for the control plane, which can name the cause.
constexpr double kUcxFailureGrace = 2;
// How often a wait for messages, or for a connection, checks for failures and interrupts.
constexpr double kMessagePoll = 0.02;
// How often a waiting rank asks its peers' machines whether a rank there has died.
constexpr double kRemoteHealthPoll = 0.25;
// How long each of the two rounds of questions after a timeout waits for its answers.
constexpr double kStragglerAnswer = 1;
// How long a failing rank waits for its error to be sent to the other machines.
constexpr double kFailureFlush = 0.25;

// ---- GPUs (core/cuda/, comm/watchdog.cpp, comm/nccl/, comm/p2p/) ----

// How long a wait for a CUDA event yields its core, and how often it polls after that.
constexpr double kEventYield = 1e-3;
constexpr double kEventPoll = 50e-6;
// How often the watchdog's thread wakes.
constexpr double kWatchdogPoll = 0.025;
// How old a launch is before the watchdog queries it, so that a healthy job is seldom queried.
constexpr double kWatchdogMinAge = 0.1;
// How much longer than T the watchdog, or a wait for NCCL, lets a call run.
constexpr double kWatchdogExtra = 1;
// How long a wait for NCCL yields its core, and how often it polls after that.
constexpr double kNcclYield = 1e-3;
constexpr double kNcclPoll = 200e-6;
// How long ncclCommFinalize may take, before the communicator is aborted instead of destroyed.
constexpr double kNcclFinalize = 1;
// How long a rank waits for NCCL to free a communicator, where that might never end: after a failed
// start, or while a graph holds one of its calls.
constexpr double kNcclFree = 1;
// How much longer than T a p2p kernel waits for a peer.
constexpr double kP2pKernelExtra = 3;
// How often a waiting p2p kernel reads the abort flag, which is in host memory and slow to read.
constexpr double kP2pKernelPoll = 200e-6;
// How long a mismatch that a kernel found waits for the hosts' comparison, which can name both
// calls, and how often it checks for that.
constexpr double kP2pMismatchGrace = 1;
constexpr double kP2pMismatchPoll = 1e-3;
// How long the kernels of the p2p self-check wait, if T is longer, and how often the host checks
// the peers meanwhile.
constexpr double kP2pSelfCheck = 30;
constexpr double kP2pSelfCheckPoll = 0.05;
// How long a leaving rank waits for its peers to unmap its memory, and how often it checks. Ranks
// mostly leave together. If they do not, the memory is freed later.
constexpr double kP2pUnmap = 1;
constexpr double kP2pUnmapPoll = 200e-6;

// ---- Reads of other ranks' memory (comm/reads/) ----

// How long a gather between hosts waits for the other ranks to ask for the same, before it reads
// the shards by itself. It waits that long for each doubling of the ranks, since reading from
// more of them costs more.
constexpr double kGatherTogether = 0.25;
// How long a rank that leaves waits for the others, before it serves them in the background.
constexpr double kLeaveTogether = 0.25;
// How often a rank looks whether a gather that needs all ranks is stuck, and how many times in a
// row it must find a peer waiting for it elsewhere.
constexpr double kDeadlockPoll = 1;
constexpr int kDeadlockPolls = 3;

// ---- Sockets (net/, rpc/) ----

// How much longer than T a connection may go unacknowledged before TCP closes it.
constexpr double kSocketExtra = 5;
// TCP probes an idle connection this many times within that limit, at intervals within the bounds.
constexpr int kKeepAliveProbes = 4;
constexpr int kKeepAliveShortest = 1;
constexpr int kKeepAliveLongest = 60;
// How long an accepted connection has to prove that it knows the job's token.
constexpr double kHandshake = 10;
// How long the listener pauses when the process is out of file descriptors.
constexpr double kAcceptRetry = 0.05;
// How long after a connection closes its peer is reported lost, since its last frames may be on
// another connection. The delay repeats, up to this many times, while handshakes are under way.
constexpr double kPeerLostDelay = 0.05;
constexpr int kPeerLostMaxDelays = 10;
// How long a closing endpoint, or UCX worker, waits for its connections to send what is queued.
constexpr double kCloseLinger = 0.25;
// How long the addresses of a host name have to accept a probe, how long once one of them has
// refused it, and how often the probe checks.
constexpr double kAddressProbe = 2;
constexpr double kAddressProbeAfterRefusal = 0.1;
constexpr double kAddressProbePoll = 0.02;
// How long an RPC worker waits for its part of a barrier to be sent, since it may exit next.
constexpr double kRpcBarrierFlush = 1;

// ---- Launching workers (launch/, cli/) ----

// How often the caller of sw_spawn checks for a signal and for the supervisor's exit.
constexpr Backoff kSpawnPoll{.fraction = 0.05, .shortest = 100e-6, .longest = 0.05};
// How often the supervisor wakes without a signal: while all is well, and after a failure.
constexpr double kSupervisorIdlePoll = 60;
constexpr double kSupervisorPoll = 0.02;
// How long the failure of a worker that only lost a peer is held back, so that the peer's own
// failure is reported as the cause.
constexpr double kRootCauseWait = 3;
// How long a launcher may be silent before the others count its machine as lost: T, within these
// bounds. A job that cannot restart gains nothing by haste, and waits as long as TCP does.
constexpr double kLauncherSilenceShortest = 3;
constexpr double kLauncherSilenceLongest = 10;
// How often a launcher tells the others that it lives, and calls at the master's address if it
// looks for the job or for machine 0.
constexpr double kLauncherHeartbeat = 0.5;
// How much longer than T a launcher waits for another to decide what follows a failure.
constexpr double kLeaderExtra = 15;
// How much longer than T all ranks may show no life, and how often a supervisor looks, given T.
constexpr double kStallExtra = 6;
constexpr Backoff kStallPoll{.fraction = 0.02, .shortest = 0.5, .longest = 10};
// Ranks that compute but never call the library may be spinning. They get this many times T, and
// then kStallExtra. Each restart for that reason multiplies their time by the second number.
constexpr double kSpinTimeouts = 3;
constexpr double kSpinGrowth = 4;
// How long after a signal to the whole process group the launcher's own copy of it may come.
constexpr double kSignalEcho = 1;
// How long a job that reports no progress must run for its failure to count as a new one.
constexpr double kLongAttempt = 600;
// How long the supervisor waits for processes that SIGKILL does not end.
constexpr double kAfterKill = 5;
// How long `shardwise run` reads the ranks' output after they have ended, and how often it checks
// whether they have.
constexpr double kOutputDrain = 1;
constexpr double kOutputPoll = 0.2;
// How long an interrupted `shardwise run` may block on its output before it ends by the signal.
constexpr double kInterruptedExit = 2;

// ---- Files and buffers (checkpoint/, sharding/) ----

// How long a file that its folder lists may fail to be looked up, and how often that is retried.
// NFS caches a failed look-up for 60 s by default.
constexpr double kFileLookUp = 120;
constexpr double kFileLookUpPoll = 0.1;
// After a rank has copied a snapshot to another machine, it leaves the link to the steps for this
// many times as long. Copies then run for 2% of the time, which is the most that they can cost.
constexpr double kSnapshotCopyRestFactor = 49;
// How long a gradient waits for a buffer that is still being reduced, before it takes new memory.
// That is longer than one rank usually lags another. It is at most this fraction of T.
constexpr double kGradBufferWait = 5;
constexpr double kGradBufferWaitFraction = 0.25;

// ---- The order ----

// A wait on the host notices T before the watchdog does, and the watchdog before a p2p kernel.
static_assert(std::max(kShmPoll, kMessagePoll) < kWatchdogExtra);
static_assert(kWatchdogExtra + kWatchdogPoll < kP2pKernelExtra);
// TCP gives up last: the connections must still carry the questions and the error.
static_assert(kP2pKernelExtra < kSocketExtra);
static_assert(kWatchdogExtra + 2 * kStragglerAnswer + kFailureFlush < kSocketExtra);
// Rank 0 notices T, and another rank reads its answer, before that rank gives up.
static_assert(2 * (kJoinPoll.longest + kStoreSocketPoll) < kJoinExtra);
static_assert(kLocalJoinBurst + kInterruptPoll < kJoinExtra);
// The control plane reports a dead peer before UCX's failure counts.
static_assert(kPeerLostMaxDelays * kPeerLostDelay + kPeerExitGrace + kMessagePoll <
              kUcxFailureGrace);
// A rank that waits for a gradient buffer goes on before the peers that wait for it time out.
static_assert(kGradBufferWaitFraction < 1);
// A failing worker tells its peers, destroys a communicator and exits while the supervisor still
// waits for the cause.
static_assert(kFailureFlush + 2 * kCloseLinger + std::max(kNcclFinalize + kNcclFree, kP2pUnmap) <
              kRootCauseWait);
// An interrupted launcher passes on the ranks' last output before it ends.
static_assert(kOutputPoll + kOutputDrain + kOutputPoll < kInterruptedExit);
// Each loop polls within the period that it measures.
static_assert(std::max({kMessagePoll, kWatchdogPoll, kNcclPoll, kP2pSelfCheckPoll}) <
              kPeerExitGrace);
static_assert(kShmYield < kShmPoll && kShmPoll < kShmFinishGrace);
static_assert(kShmPoll < 1, "a Futex sleeps for less than a second");
static_assert(kWirePoll.longest < kMessagePoll && kMessagePoll < kRemoteHealthPoll);
static_assert(kWatchdogPoll < kWatchdogMinAge && kWatchdogMinAge < kWatchdogExtra);
static_assert(kP2pMismatchPoll < kP2pMismatchGrace && kP2pUnmapPoll < kP2pUnmap);
static_assert(kAddressProbePoll < kAddressProbeAfterRefusal &&
              kAddressProbeAfterRefusal < kAddressProbe);
static_assert(kSupervisorPoll < std::min({kRootCauseWait, kLauncherHeartbeat, kAfterKill}));
// A launcher is not lost for a few late heartbeats, and its followers outwait its own silence.
static_assert(4 * kLauncherHeartbeat < kLauncherSilenceShortest);
static_assert(kLauncherSilenceLongest < kLeaderExtra);
static_assert(kSocketExtra < kStallExtra);

}  // namespace timeouts

// Names the setting that a user must raise to lengthen a timeout of `seconds`, for an error's text.
inline std::string name_timeout(double seconds) {
  constexpr const char* kGiven = "the timeout that the communicator or process group was made with";
  const char* variable = std::getenv("SHARDWISE_TIMEOUT");
  if (variable != nullptr && std::strtod(variable, nullptr) == seconds) return "SHARDWISE_TIMEOUT";
  if (variable != nullptr || seconds != timeouts::kDefault) return kGiven;
  return std::string(kGiven) + ", or if it has none set SHARDWISE_TIMEOUT";
}

}  // namespace shardwise
