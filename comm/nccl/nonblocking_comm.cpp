// Starts, uses, aborts and frees an NCCL communicator without an unbounded wait for a peer.
#include "comm/nccl/nonblocking_comm.hpp"

#include <thread>
#include <utility>

namespace shardwise::nccl {
namespace {

// Only reductions need a type. NCCL has no 16-bit integers, and ReduceFormat widens those.
DataType type_of(Dtype dtype) {
  using enum DataType;
  if (dtype == Dtype::kU32) return kU32;
  if (dtype == Dtype::kU64) return kU64;
  if (dtype == Dtype::kBool) return kU8;
  constexpr std::array kTypes = {kF64, kF32, kF16, kBF16, kI64, kI32, kU8, kI8};
  return kTypes.at(static_cast<size_t>(dtype));
}

// Maps an average to a sum, because NCCL's own average would round 1 / size to the element type.
RedOp operation_of(Op op) {
  using enum RedOp;
  constexpr std::array kOperations = {kSum, kSum, kProd, kMin, kMax};
  return kOperations.at(static_cast<size_t>(op));
}

}  // namespace

NonBlockingComm::NonBlockingComm(const Membership& membership, const HostLink& host, Device& device,
                                 const Options& options)
    : job_rank_(membership.rank),
      members_(options.members.empty() ? all_ranks(membership.size) : options.members),
      rank_(static_cast<int>(std::ranges::find(members_, job_rank_) - members_.begin())),
      purpose_(options.purpose),
      health_(host.health),
      device_(device),
      own_stream_(device.make_stream()),
      event_(device.make_event()) {
  const cuda::OnDevice scope(device_.index());
  std::vector<UniqueId> ids(membership.size);
  if (rank_ == 0) check_result(nccl_.get_unique_id(&ids[job_rank_]));
  host.transport.run(all_gather_in_place({ids.data(), ids.size() * sizeof(UniqueId)}, job_rank_,
                                         membership.size, "sw_comm_create on CUDA"),
                     {});

  Config config{.blocking = nccl_.can_be_non_blocking() ? 0 : 1, .max_ctas = options.channels};
  try {
    wait_for_call(nccl_.comm_init_rank_config(&comm_, size(), ids[members_[0]], rank_, &config));
  } catch (const Error&) {
    if (freed_.valid()) freed_.wait_for(Seconds(timeouts::kNcclFree));
    throw;
  }
  is_initialized_ = true;
}

NonBlockingComm::~NonBlockingComm() {
  const cuda::OnDevice scope(device_.index());
  bool is_finalized = false;
  if (!is_aborted_) {  // Destroying waits for the other ranks, unless finalizing is over.
    Result result = nccl_.comm_finalize(comm_);
    const Deadline deadline(timeouts::kNcclFinalize);
    while (result == Result::kInProgress && !deadline.passed()) {
      std::this_thread::yield();
      result = state();
    }
    is_finalized = result == Result::kSuccess;
  }
  despite_errors([&] {
    if (comm_ != nullptr) free_in_background(is_finalized ? nccl_.comm_destroy : nccl_.comm_abort);
    if (!was_captured_) return freed_.wait();
    // NCCL waits until each graph with its calls is destroyed, which only the program can do.
    freed_.wait_for(Seconds(timeouts::kNcclFree));
  });
}

void NonBlockingComm::run(std::span<const Collective> calls, Stream stream) {
  launch(stream, [&](cudaStream_t on, const OnResult& on_result) {
    for (const Collective& c : calls) {
      const DataType type = c.pattern().reduces ? type_of(c.dtype) : DataType::kU8;
      const RedOp op = operation_of(c.op);
      if (c.kind == Kind::kAllReduce) {
        on_result(nccl_.all_reduce(c.send, c.recv, c.count, type, op, comm_, on));
      } else if (c.kind == Kind::kReduceScatter) {
        on_result(nccl_.reduce_scatter(c.send, c.recv, c.count, type, op, comm_, on));
      } else if (c.kind == Kind::kReduce) {
        void* recv = c.receives(rank_) ? c.recv : nullptr;
        on_result(nccl_.reduce(c.send, recv, c.count, type, op, c.root, comm_, on));
      } else if (c.kind == Kind::kAllGather) {
        on_result(nccl_.all_gather(c.send, c.recv, c.bytes(), type, comm_, on));
      } else {
        const void* send = c.sends(rank_) ? c.send : c.recv;
        on_result(nccl_.broadcast(send, c.recv, c.bytes(), type, c.root, comm_, on));
      }
    }
  });
}

void NonBlockingComm::exchange(std::span<const Transfer> transfers, Stream stream) {
  launch(stream, [&](cudaStream_t on, const OnResult& on_result) {
    for (const auto& [is_send, peer, buffer] : transfers) {
      on_result(is_send ? nccl_.send(buffer.data, buffer.bytes(), DataType::kU8, peer, comm_, on)
                        : nccl_.recv(buffer.data, buffer.bytes(), DataType::kU8, peer, comm_, on));
    }
  });
}

void NonBlockingComm::launch(Stream stream,
                             const std::function<void(cudaStream_t, const OnResult&)>& issue) {
  // NCCL launches from a thread of its own, for which this handle would mean another stream.
  if (cuda::native(stream) == cudaStreamPerThread) {
    const Stream own{own_stream_.get()};
    event_->relay(stream, own);
    launch(own, issue);
    return event_->relay(own, stream);
  }

  const cuda::OnDevice scope(device_.index());
  Result first_error = Result::kSuccess;
  const OnResult on_result = [&](Result result) {
    if (first_error == Result::kSuccess && result != Result::kInProgress) first_error = result;
  };
  std::unique_lock lock(mutex_);
  if (is_aborted_) health_.check();
  was_captured_ |= cuda::capture_of(stream) != 0;
  on_result(nccl_.group_start());
  issue(cuda::native(stream), on_result);
  const Result result = nccl_.group_end();
  lock.unlock();
  wait_for_call(first_error != Result::kSuccess ? first_error : result);
}

void NonBlockingComm::finish(Stream stream) {
  event_->record(stream);
  wait_until([&] {
    check_result(state());
    return event_->wait(0);
  });
}

// Waits until NCCL has finished a call that returned `result`. Until then the call's kernel may not
// be on the stream, and no other call may follow.
void NonBlockingComm::wait_for_call(Result result) {
  wait_until([&] {
    check_result(result);
    result = state();
    check_result(result);
    return result == Result::kSuccess;
  });
}

// Polls `is_done`. If a peer is lost or time runs out, it fails all ranks, aborts and throws.
void NonBlockingComm::wait_until(const std::function<bool()>& is_done) {
  const char* what = purpose_ != nullptr ? purpose_ : health_.launching();
  if (what == nullptr) what = "a call to NCCL";
  const double limit = health_.timeout() + timeouts::kWatchdogExtra;
  PeerWatch watch(health_, PeerWatch::Leavers::kHaveDoneTheirPart);
  try {
    for (const Stopwatch waited; !is_done();) {
      std::this_thread::yield();  // NCCL's thread may have no other core.
      if (waited.seconds() < timeouts::kNcclYield) continue;
      health_.check();
      watch.check(members_, [&] { return what; });
      if (waited.seconds() > limit) health_.raise_timeout({}, what);
      sleep_seconds(timeouts::kNcclPoll);
    }
  } catch (const Error&) {
    health_.fail_all_with_current_exception();  // The other ranks do not know of a CUDA error yet.
    abort();
    throw;
  }
}

void NonBlockingComm::check() {
  health_.check();
  check_result(state());
}

Result NonBlockingComm::state() {
  const std::lock_guard lock(mutex_);
  if (is_aborted_) health_.check();
  Result state = Result::kSuccess;
  const Result asked = nccl_.comm_get_async_error(comm_, &state);
  return asked != Result::kSuccess ? asked : state;
}

void NonBlockingComm::check_result(Result result) {
  if (result == Result::kSuccess || result == Result::kInProgress) return;
  // NCCL does not say which peer it has lost.
  for (const int peer : members_) {
    const std::optional<PeerExit> gone = health_.exit_of(peer);
    if (gone && !gone->is_orderly) health_.raise_peer_exit(peer, *gone, "a call to NCCL");
  }
  health_.raise(Status::kSystem,
                cat("NCCL failed on rank ", job_rank_, ": ", nccl_.get_error_string(result), ": ",
                    nccl_.get_last_error(nullptr)));
}

// Revokes the communicator where that is safe, and otherwise aborts it in the background.
// ncclCommAbort stops the kernels and then frees, which waits for all work on the GPU, perhaps for
// another library's kernel that needs the same lost rank. ncclCommRevoke only stops them, but not
// for good: a graph that is replayed later would wait for its peers again.
void NonBlockingComm::abort() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_aborted_, true) || comm_ == nullptr) return;
  if (nccl_.comm_revoke != nullptr && is_initialized_ && !was_captured_) {
    const cuda::OnDevice scope(device_.index());
    const Result result = nccl_.comm_revoke(comm_, 0);
    if (result == Result::kSuccess || result == Result::kInProgress) return;
  }
  free_in_background(nccl_.comm_abort);
}

void NonBlockingComm::free_in_background(Result (*how)(Comm)) {
  std::packaged_task<void()> task([how, gpu = device_.index(), comm = comm_] {
    const cuda::OnDevice scope(gpu);
    how(comm);
  });
  std::future<void> freed = task.get_future();
  std::thread(std::move(task)).detach();
  freed_ = std::move(freed);
  comm_ = nullptr;
}

}  // namespace shardwise::nccl
