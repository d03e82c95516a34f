// An NCCL communicator that cannot hang its caller: it is non-blocking, and every wait for it
// watches the peers and the clock. Another thread may check or abort it.
#pragma once

#include <future>
#include <mutex>

#include "comm/nccl/library.hpp"
#include "comm/transport.hpp"
#include "core/deadline.hpp"

namespace shardwise::nccl {

class Session {
 public:
  // Collective. Its kernels have at most `channels` blocks.
  Session(const Membership& membership, const HostLink& host, Device& device, int channels);
  ~Session();

  // These return once their kernel is on the stream. The calls of one form a single NCCL group.

  // All-reduce, reduce-scatter, reduce, all-gather or broadcast. An average is left as a sum.
  void run(std::span<const Collective> calls, Stream stream);
  void run(const Collective& call, Stream stream) { run(std::span(&call, 1), stream); }
  // Either buffer may be empty.
  struct Message {
    int peer;
    ConstBuffer outgoing;
    Buffer incoming;
  };
  void exchange(std::span<const Message> messages, Stream stream);

  // Waits for the work on a stream, and gives up if a peer is lost or the deadline passes.
  void finish(Stream stream);

  void check();
  // Stops its kernels, and waits for nothing on the GPU.
  void abort();

 private:
  using Note = std::function<void(Result)>;

  // `issue` makes NCCL calls on the stream that it is given, and passes each result to the note.
  void launch(Stream stream, const std::function<void(cudaStream_t, const Note&)>& issue);
  void wait_until(const std::function<bool()>& is_done);
  void wait_for_call(Result result);
  Result state();
  void check_result(Result result);
  void free_in_background(Result (*how)(Comm));
  void wait_until_freed();

  const Library& nccl_ = Library::get();
  int rank_;
  int size_;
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
  // It only follows a failure of the roster.
  bool is_aborted_ = false;
  std::future<void> freed_;
};

}  // namespace shardwise::nccl
