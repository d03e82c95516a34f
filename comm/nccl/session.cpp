#include "comm/nccl/session.hpp"

#include <future>
#include <thread>
#include <utility>

namespace shardwise::nccl {
namespace {

constexpr double kEagerSeconds = 1e-3;

}  // namespace

Session::Session(const Membership& membership, const HostLink& host, int gpu)
    : rank_(membership.rank), size_(membership.size), roster_(host.roster), gpu_(gpu) {
  const cuda::OnDevice scope(gpu_);
  ncclUniqueId id{};
  if (membership.rank == 0) check_result(ncclGetUniqueId(&id));
  host.transport.run(broadcast_in_place({&id, sizeof id}, 0, "sw_comm_create on CUDA"), {});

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
  despite_errors([&] { end(result == ncclSuccess ? ncclCommDestroy : ncclCommAbort); });
}

// Both ways wait for the end of every graph that has captured a call, and only the program can
// bring that about. By then an abort has stopped the kernels.
void Session::end(ncclResult_t (*how)(ncclComm_t)) {
  std::packaged_task<void()> task([how, gpu = gpu_, comm = std::exchange(comm_, nullptr)] {
    const cuda::OnDevice scope(gpu);
    how(comm);
  });
  if (!was_captured_) return task();
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(std::chrono::seconds(1));
}

void Session::launch(Stream stream, const std::function<void(ncclComm_t, const Note&)>& issue) {
  const cuda::OnDevice scope(gpu_);
  ncclResult_t first_error = ncclSuccess;
  const Note note = [&](ncclResult_t result) {
    if (first_error == ncclSuccess && result != ncclInProgress) first_error = result;
  };
  std::unique_lock lock(mutex_);
  if (comm_ == nullptr) roster_.check();
  was_captured_ |= cuda::capture_of(stream) != 0;
  note(ncclGroupStart());
  issue(comm_, note);
  const ncclResult_t result = ncclGroupEnd();
  lock.unlock();
  settle(first_error != ncclSuccess ? first_error : result);
}

void Session::check() {
  try {
    roster_.check();
    check_result(state());
  } catch (const Error&) {
    abort();
    throw;
  }
}

// Until a call has settled, its kernel may not be on the stream, and no other call may follow.
void Session::settle(ncclResult_t result) {
  const char* const what = "a call to NCCL";
  Vigil vigil(roster_, Vigil::Leavers::kHaveDoneTheirPart);
  try {
    check_result(result);
    for (const Stopwatch waited; (result = state()) == ncclInProgress;) {
      if (waited.seconds() < kEagerSeconds) continue;
      roster_.check();
      vigil.patrol(all_ranks(size_), [&] { return what; });
      // A peer whose host is late is named by the watchdog, which gets a moment's head start.
      if (waited.seconds() > roster_.timeout() + 1) roster_.raise_timeout({}, what);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    check_result(result);
  } catch (const Error&) {
    abort();
    throw;
  }
}

ncclResult_t Session::state() {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) roster_.check();
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm_, &state);
  return asked != ncclSuccess ? asked : state;
}

void Session::check_result(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  // NCCL does not say which peer it has lost.
  for (int peer = 0; peer < size_; ++peer) {
    const std::optional<Absence> gone = roster_.absence(peer);
    if (gone && !gone->is_orderly) roster_.raise_absent(peer, *gone, "a call to NCCL");
  }
  roster_.raise(Status::kSystem, cat("NCCL failed on rank ", rank_, ": ",
                                     ncclGetErrorString(result), ": ", ncclGetLastError(nullptr)));
}

void Session::abort() {
  const std::lock_guard lock(mutex_);
  if (comm_ != nullptr) end(ncclCommAbort);
}

}  // namespace shardwise::nccl
