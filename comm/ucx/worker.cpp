// Opens, drives and closes a UCX worker.
#include "comm/ucx/worker.hpp"

#include <poll.h>

#include <atomic>

#include "comm/ucx/log.hpp"
#include "core/error.hpp"

namespace shardwise::ucx {
namespace {

// How many messages have ended in this process, and how many had when this thread last paused. The
// difference tells a thread of a message that another has ended since it last tested.
std::atomic<uint64_t> messages_done = 0;
thread_local uint64_t messages_seen = 0;

}  // namespace

Worker::Worker(const Settings& settings) {
  open(settings);
  thread_ = std::thread([this] { run_progress_thread(); });
}

void Worker::open(const Settings& settings) {
  const LogCapture log;
  const auto check = [&](ucs_status_t status) {
    if (status == UCS_OK) return;
    fail(Status::kUnavailable,
         "UCX cannot start: ", *log.first() != '\0' ? log.first() : ucs_status_string(status));
  };
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owner(config,
                                                                           ucp_config_release);
  for (const auto& [name, value] : settings) {
    check(ucp_config_modify(config, name.c_str(), value.c_str()));
  }

  ucp_params_t features{};
  features.field_mask = UCP_PARAM_FIELD_FEATURES;
  features.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check(ucp_init(&features, config, &context));
  context_.reset(context);

  ucp_worker_params_t threads{};
  threads.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  threads.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context, &threads, &worker));
  worker_.reset(worker);
  check(ucp_worker_get_efd(worker, &event_fd_));

  ucp_worker_attr_t found{};
  found.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
  found.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
  check(ucp_worker_query(worker, &found));
  address_.assign(reinterpret_cast<const char*>(found.address), found.address_length);
  ucp_worker_release_address(worker, found.address);
}

// Locks the worker for a caller. If the progress thread sleeps on the descriptor it is moved off
// it, or each message that the caller is about to take would wake it too.
std::unique_lock<std::mutex> Worker::enter() {
  std::unique_lock lock(mutex_);
  if (is_closed_) fail(Status::kOrder, "UCX has been closed, since the process is exiting");
  has_callers_ = true;
  if (std::exchange(thread_sleeps_on_fd_, false)) ucp_worker_signal(worker_.get());
  return lock;
}

std::shared_ptr<Worker::Peer> Worker::peer_at(const std::string& address) {
  const std::lock_guard lock(mutex_);
  for (auto [known, end] = peers_.equal_range(address); known != end; ++known) {
    if (known->second->status == UCS_OK) return known->second;
  }
  return peers_.emplace(address, std::make_shared<Peer>(Peer{.address = address}))->second;
}

void Worker::connect(Peer& peer) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = &peer;
  params.err_handler.cb = [](void* failed, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Peer*>(failed)->status = status;
  };
  const ucs_status_t status = ucp_ep_create(worker_.get(), &params, &peer.endpoint);
  if (status != UCS_OK) peer.status = status;
}

ucs_status_ptr_t Worker::send(Peer& peer, ucp_tag_t tag, const void* data, size_t bytes) {
  const auto lock = enter();
  const LogCapture log;
  if (peer.status == UCS_OK && peer.endpoint == nullptr) connect(peer);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how UCX returns a status.
  if (peer.status != UCS_OK) return UCS_STATUS_PTR(peer.status);
  ucp_request_param_t params = with_wake_up();
  params.cb.send = [](void* /*request*/, ucs_status_t /*status*/, void* self) {
    static_cast<Worker*>(self)->on_message_done();
  };
  return ucp_tag_send_nbx(peer.endpoint, data, bytes, tag, &params);
}

ucs_status_ptr_t Worker::receive(ucp_tag_t tag, void* data, size_t bytes) {
  const auto lock = enter();
  ucp_request_param_t params = with_wake_up();
  params.cb.recv = [](void* /*request*/, ucs_status_t /*status*/,
                      const ucp_tag_recv_info_t* /*info*/,
                      void* self) { static_cast<Worker*>(self)->on_message_done(); };
  return ucp_tag_recv_nbx(worker_.get(), data, bytes, tag, ~ucp_tag_t{0}, &params);
}

// Returns the parameters of a message that has a callback, which gets this worker.
ucp_request_param_t Worker::with_wake_up() {
  ucp_request_param_t params{};
  params.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.user_data = this;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  return params;
}

// Wakes all sleepers, since any may be the message's owner. The progress thread then stands back,
// until one of them goes to sleep again.
void Worker::on_message_done() {
  ++messages_done;
  if (!std::exchange(has_sleepers_, false)) return;
  has_callers_ = true;
  message_done_.notify_all();
}

ucs_status_t Worker::test(void* request) {
  const auto lock = enter();
  const ucs_status_t status = ucp_request_check_status(request);
  if (status != UCS_INPROGRESS) ucp_request_free(request);
  return status;
}

// UCX can cancel only a receive that no message has begun to fill.
bool Worker::abandon(void* request) noexcept {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return false;
  ucp_request_cancel(worker_.get(), request);
  const bool has_ended = ucp_request_check_status(request) != UCS_INPROGRESS;
  ucp_request_free(request);
  return has_ended;
}

void Worker::progress() {
  const auto lock = enter();
  const LogCapture log;
  ucp_worker_progress(worker_.get());
}

void Worker::pause(double idle) {
  std::unique_lock lock = enter();
  const auto has_news = [] { return messages_done != messages_seen; };
  if (!has_news()) {
    const LogCapture log;
    if (ucp_worker_progress(worker_.get()) > 0) {
      since_progress_ = {};
    } else if (std::min(idle, since_progress_.seconds()) < timeouts::kUcxYield) {
      lock.unlock();
      return std::this_thread::yield();
    } else {
      has_sleepers_ = true;
      thread_needed_.notify_one();
      message_done_.wait_for(lock, Seconds(timeouts::kMessagePoll), has_news);
    }
  }
  messages_seen = messages_done;
}

void Worker::run_progress_thread() {
  const LogCapture log;
  std::unique_lock lock(mutex_);
  while (!is_closed_) {
    if (!has_sleepers_ && std::exchange(has_callers_, false)) {
      thread_needed_.wait_for(lock, Seconds(timeouts::kUcxTakeOver));
      continue;
    }
    const bool is_idle =
        ucp_worker_progress(worker_.get()) == 0 && ucp_worker_arm(worker_.get()) == UCS_OK;
    thread_sleeps_on_fd_ = is_idle;
    lock.unlock();
    pollfd event{.fd = event_fd_, .events = POLLIN, .revents = 0};
    if (is_idle) poll(&event, 1, -1);
    lock.lock();
    thread_sleeps_on_fd_ = false;
  }
}

void Worker::close() noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(is_closed_, true)) return;
    ucp_worker_signal(worker_.get());
  }
  thread_needed_.notify_one();
  thread_.join();
  const std::lock_guard lock(mutex_);
  const LogCapture log;  // UCX warns of the messages that a failed communicator has left.
  disconnect();
  worker_.reset();
  context_.reset();
}

// Flushes the connections, and then closes them without waiting for the peers, which may be gone.
void Worker::disconnect() {
  const Deadline deadline(timeouts::kCloseLinger);
  ucp_request_param_t params{};
  linger_for(ucp_worker_flush_nbx(worker_.get(), &params), deadline);
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (const auto& [address, peer] : peers_) {
    if (peer->endpoint != nullptr) linger_for(ucp_ep_close_nbx(peer->endpoint, &params), deadline);
  }
}

// Makes progress until a request has ended, or once if the deadline has passed, and frees it.
void Worker::linger_for(ucs_status_ptr_t request, const Deadline& deadline) {
  if (!UCS_PTR_IS_PTR(request)) return;
  const Stopwatch waited;
  do {
    if (ucp_worker_progress(worker_.get()) == 0) Wire::back_off(waited.seconds());
  } while (ucp_request_check_status(request) == UCS_INPROGRESS && !deadline.passed());
  ucp_request_free(request);
}

}  // namespace shardwise::ucx
