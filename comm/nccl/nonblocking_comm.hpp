// An NCCL communicator that cannot hang its caller.
//
// Start: its first rank makes NCCL's unique id, and shares it over the host transport. Every rank
// then creates the communicator in non-blocking mode, in which an NCCL call returns at once and is
// polled until it is done. Each poll also checks the peers and the timeout, so every wait can be
// given up.
//
// Abort: after a failure, any thread may stop NCCL's kernels, so that the streams drain. Freeing
// the communicator can wait for all work on the GPU, so that is left to a detached thread.
#pragma once

#include <future>
#include <mutex>

#include "comm/nccl/library.hpp"
#include "comm/transport.hpp"
#include "core/deadline.hpp"

namespace shardwise::nccl {

class NonBlockingComm {
 public:
  struct Options {
    // The most blocks of a kernel.
    int channels;
    // The ranks of the membership that it has, in its own order. Empty means all.
    std::vector<int> members = {};
    // If it is used beside the Communicator's calls, its errors name this and not one of those.
    const char* purpose = nullptr;
  };

  // Collective over the whole membership, each of whose ranks creates the one that it is in.
  NonBlockingComm(const Membership& membership, const HostLink& host, Device& device,
                  const Options& options);
  ~NonBlockingComm();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }

  // `run` and `exchange` make one NCCL group each, and return once its kernel is on the stream.

  // Runs all-reduces, reduce-scatters, reduces, all-gathers or broadcasts. An average is left as a
  // sum.
  void run(std::span<const Collective> calls, Stream stream);
  void run(const Collective& call, Stream stream) { run(std::span(&call, 1), stream); }
  // None of the buffers is empty.
  void exchange(std::span<const Transfer> transfers, Stream stream);

  // Waits for the work on a stream, and gives up if a peer is lost or the deadline passes.
  void finish(Stream stream);

  void check();
  // Stops NCCL's kernels, and waits for nothing on the GPU. Any thread may call this and `check`.
  void abort();

 private:
  using OnResult = std::function<void(Result)>;

  // Makes one NCCL group. `issue` makes NCCL calls on the stream that it is given, and passes each
  // result to its second argument.
  void launch(Stream stream, const std::function<void(cudaStream_t, const OnResult&)>& issue);
  void wait_until(const std::function<bool()>& is_done);
  void wait_for_call(Result result);
  Result state();
  void check_result(Result result);
  void free_in_background(Result (*how)(Comm));

  const Library& nccl_ = Library::get();
  // The membership's numbers of this rank and of all, and then this rank's number in NCCL.
  int job_rank_;
  std::vector<int> members_;
  int rank_;
  const char* purpose_;
  HealthMonitor& health_;
  Device& device_;
  // Stands in for cudaStreamPerThread.
  Owner own_stream_;
  std::unique_ptr<Event> event_;

  // Aborting is safe only while no other thread is inside NCCL.
  std::mutex mutex_;
  Comm comm_ = nullptr;
  bool is_initialized_ = false;
  bool was_captured_ = false;
  // Set only after the HealthMonitor holds a failure, so `health_.check()` then throws.
  bool is_aborted_ = false;
  std::future<void> freed_;
};

}  // namespace shardwise::nccl
