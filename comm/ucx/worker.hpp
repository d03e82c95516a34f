// A UCX worker, which all communicators of a process share, and the thread that drives it.
//
// UCX moves data only inside calls to it. A thread that waits for a message makes those calls
// itself, which is quickest. Once it has waited a while it goes to sleep, and the *progress thread*
// takes over and wakes it when a message is done. That thread also takes over whenever no caller
// has come for a moment, so that what a rank owes its peers is sent while the rank computes. With
// nothing to do it sleeps on the worker's file descriptor.
#pragma once

#include <ucp/api/ucp.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/ucx/settings.hpp"

namespace shardwise::ucx {

class Worker {
 public:
  // The connection to another worker. It is made at the first send.
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  explicit Worker(const Settings& settings);
  ~Worker() { close(); }
  Worker(const Worker&) = delete;

  // Gives what has been sent a moment to leave, and frees everything. Later calls throw.
  void close() noexcept;

  const std::string& address() const { return address_; }
  // Returns the connection to the worker at `address`. It is a new one if the last has failed.
  std::shared_ptr<Peer> peer_at(const std::string& address);

  // These start a message, and return a request, or the status of one that has ended at once.
  ucs_status_ptr_t send(Peer& peer, ucp_tag_t tag, const void* data, size_t bytes);
  ucs_status_ptr_t receive(ucp_tag_t tag, void* data, size_t bytes);
  // Returns a request's status. Unless that is UCS_INPROGRESS, the request is freed.
  ucs_status_t test(void* request);
  // Frees a request. Returns whether it has ended, so that UCX will not touch its memory.
  bool abandon(void* request) noexcept;

  // Makes progress without waiting. The progress thread makes none while callers keep coming.
  void progress();
  // Makes progress, or waits a moment for it. No message of the caller's has ended for `idle`
  // seconds.
  void pause(double idle);

 private:
  void open(const Settings& settings);
  std::unique_lock<std::mutex> enter();
  void connect(Peer& peer);
  ucp_request_param_t with_wake_up();
  void on_message_done();
  void run_progress_thread();
  void linger_for(ucs_status_ptr_t request, const Deadline& deadline);
  void disconnect();

  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  std::string address_;
  int event_fd_ = -1;

  // Held during every call to UCX, and so during its callbacks. It guards all that follows.
  std::mutex mutex_;
  // Connections last as long as the worker. UCX pairs a connection with the peer's one in the other
  // direction, so closing one would break that for all communicators of the peer.
  std::multimap<std::string, std::shared_ptr<Peer>> peers_;
  Stopwatch since_progress_;
  std::condition_variable message_done_;
  std::condition_variable thread_needed_;
  // Whether a caller has come since the progress thread last looked, and whether one is asleep.
  bool has_callers_ = false;
  bool has_sleepers_ = false;
  bool thread_sleeps_on_fd_ = false;
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace shardwise::ucx
