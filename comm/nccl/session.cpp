#include "comm/nccl/session.hpp"

#include <thread>
#include <utility>

namespace shardwise::nccl {
namespace {

constexpr double kEagerSeconds = 1e-3;
// A peer may finish its part of a collective and exit a little before ours is done.
constexpr double kGraceSeconds = 0.5;

}  // namespace

Session::Session(const Membership& membership, HostLink host, int gpu)
    : membership_(membership), host_(std::move(host)), gpu_(gpu) {
  const cuda::OnDevice scope(gpu_);
  ncclUniqueId id{};
  if (membership.rank == 0) check_result(ncclGetUniqueId(&id));
  host_.transport->run(broadcast_in_place({&id, sizeof id}, 0, "sw_comm_create on CUDA"), {});

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  settle(ncclCommInitRankConfig(&comm_, membership.size, id, membership.rank, &config));
}

Session::~Session() {
  if (comm_ == nullptr) return;
  const cuda::OnDevice scope(gpu_);
  // Destroying waits for the other ranks, unless finalizing is over.
  ncclResult_t result = ncclCommFinalize(comm_);
  for (const Deadline patience(1); result == ncclInProgress && !patience.passed();) {
    std::this_thread::yield();
    result = state();
  }
  result == ncclSuccess ? ncclCommDestroy(comm_) : ncclCommAbort(comm_);
}

void Session::launch(const std::function<void(ncclComm_t, const Note&)>& issue) {
  const cuda::OnDevice scope(gpu_);
  ncclResult_t first_error = ncclSuccess;
  const Note note = [&](ncclResult_t result) {
    if (first_error == ncclSuccess && result != ncclInProgress) first_error = result;
  };
  note(ncclGroupStart());
  issue(comm_, note);
  const ncclResult_t result = ncclGroupEnd();
  settle(first_error != ncclSuccess ? first_error : result);
}

void Session::check() {
  try {
    host_.transport->check();
  } catch (const Error&) {
    abort();
    throw;
  }
  check_result(state());
}

void Session::patrol(double seconds) {
  try {
    check();
    check_peers(seconds);
  } catch (const Error&) {
    // The abort has freed the stream. The waiter gets the error from check when its wait ends.
  }
}

// Until a call has settled, its kernel may not be on the stream, and no other call may follow.
void Session::settle(ncclResult_t result) {
  check_result(result);
  const Clock::time_point start = Clock::now();
  while ((result = state()) == ncclInProgress) {
    const double waited = std::chrono::duration<double>(Clock::now() - start).count();
    if (waited < kEagerSeconds) continue;
    check();
    check_peers(waited);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  check_result(result);
}

void Session::check_peers(double waited) {
  std::vector<int> behind;
  for (int peer = 0; peer < membership_.size; ++peer) {
    if (peer == membership_.rank) continue;
    const Roster::Presence presence = host_.roster->presence(peer);
    const bool is_behind = host_.roster->announced(peer) < collectives_;
    if ((presence != Roster::Presence::kHere && is_behind) ||
        (presence == Roster::Presence::kDead && waited > kGraceSeconds)) {
      raise(Status::kPeer, cat("rank ", peer, " ", Roster::describe(presence), " while rank ",
                               membership_.rank, " waited for NCCL"));
    }
    if (is_behind) behind.push_back(peer);
  }
  if (waited < membership_.timeout) return;
  raise(Status::kTimeout,
        cat(behind.empty() ? "NCCL's work did not finish"
                           : cat(name_ranks(behind), " did not arrive"),
            " within ", membership_.timeout, " s while rank ", membership_.rank,
            " waited for collective ", collectives_,
            ". Every rank must make the same calls in the same order; if one is only ",
            "slow, raise SHARDWISE_TIMEOUT."));
}

ncclResult_t Session::state() {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm_, &state);
  return asked != ncclSuccess ? asked : state;
}

void Session::check_result(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  raise(Status::kSystem, cat("NCCL failed on rank ", membership_.rank, ": ",
                             ncclGetErrorString(result), ": ", ncclGetLastError(nullptr)));
}

void Session::raise(Status status, const std::string& message) {
  abort();
  host_.roster->raise(status, message);
}

void Session::abort() {
  const cuda::OnDevice scope(gpu_);
  if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
}

}  // namespace shardwise::nccl
