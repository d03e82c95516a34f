// A wire over UCX, which carries messages by TCP, InfiniBand or RoCE. It is built as a module.
#include <unistd.h>

#include <atomic>

#include "comm/ucx/worker.hpp"
#include "core/error.hpp"

namespace shardwise::ucx {
namespace {

// The workers of this process, one for each choice of settings. Each lives while a wire uses it.
struct Registry {
  std::mutex mutex;
  std::map<Settings, std::weak_ptr<Worker>> workers;
  // How many workers exist, and the process that made them. A fork copies both.
  std::atomic<int> count = 0;
  std::atomic<pid_t> owner = 0;

  bool is_inherited() const { return count > 0 && owner != getpid(); }
};
Registry& registry = *new Registry;  // Outlives static wires.

std::shared_ptr<Worker> worker_with(const Settings& settings) {
  // UCX counts on a thread of its own, which a child does not have and UCX does not start again.
  if (registry.is_inherited()) {
    fail(Status::kUnavailable, "this process was forked from one that was using UCX");
  }
  const std::lock_guard lock(registry.mutex);
  std::weak_ptr<Worker>& known = registry.workers[settings];
  if (auto worker = known.lock()) return worker;
  auto opened = std::make_unique<Worker>(settings);
  registry.owner = getpid();
  ++registry.count;
  const std::shared_ptr<Worker> worker(opened.release(), [](Worker* unused) {
    delete unused;
    --registry.count;
  });
  known = worker;
  return worker;
}

// Closes the workers of communicators that the program has not destroyed. It runs after all exit
// handlers, which may still communicate, and before UCX's own libraries are finalized.
[[gnu::destructor]] void close_workers_at_exit() {
  if (registry.is_inherited()) return;
  const std::lock_guard lock(registry.mutex);
  for (const auto& [settings, known] : registry.workers) {
    if (const auto worker = known.lock()) worker->close();
  }
}

class UcxWire final : public AddressedWire {
 public:
  explicit UcxWire(std::shared_ptr<Worker> worker) : worker_(std::move(worker)) {}

  const char* name() const override { return "ucx"; }
  bool allows_shorter_sends() const override { return true; }
  std::string address() const override { return worker_->address(); }

  void set_peers(int rank, const std::vector<std::string>& addresses) override {
    rank_ = rank;
    for (const std::string& address : addresses) peers_.push_back(worker_->peer_at(address));
  }

  void* start(const Message& m) override {
    auto request = std::make_unique<Request>();
    ucs_status_ptr_t result =
        m.is_send ? worker_->send(*peers_[m.peer], tag_of(m.tag, rank_), m.data, m.bytes)
                  : worker_->receive(tag_of(m.tag, m.peer), m.data, m.bytes);
    request->status = UCS_PTR_STATUS(result);
    request->handle = result;
    return request.release();
  }

  // A failure is reported only after a while. Its usual cause is a peer that has died or left, and
  // the control plane, which learns of that too, can say which.
  bool test(void* pointer) override {
    auto* request = static_cast<Request*>(pointer);
    if (request->status == UCS_INPROGRESS) request->status = worker_->test(request->handle);
    if (request->status == UCS_INPROGRESS) return false;
    if (request->status == UCS_OK) {
      delete request;
      return true;
    }
    if (!request->grace) request->grace.emplace(timeouts::kUcxFailureGrace);
    if (!request->grace->passed()) return false;
    fail(Status::kSystem, "UCX reports: ", ucs_status_string(request->status),
         ". SHARDWISE_TRANSPORT=tcp does without UCX.");
  }

  bool abandon(void* pointer) noexcept override {
    const std::unique_ptr<Request> request(static_cast<Request*>(pointer));
    return request->status != UCS_INPROGRESS || worker_->abandon(request->handle);
  }

  void progress() override { worker_->progress(); }
  void pause(double idle) override { worker_->pause(idle); }

 private:
  struct Request {
    ucs_status_t status = UCS_OK;
    // UCX's request, while the status is UCS_INPROGRESS.
    void* handle = nullptr;
    std::optional<Deadline> grace;
  };

  // Wires can share a worker because a message's tag is one that the receiving process uses for a
  // single communicator. UCX does not match by sender, so the sender's rank is part of its tag.
  static ucp_tag_t tag_of(int tag, int sender) {
    return static_cast<ucp_tag_t>(tag) << 32 | static_cast<ucp_tag_t>(sender);
  }

  std::shared_ptr<Worker> worker_;
  int rank_ = 0;
  std::vector<std::shared_ptr<Worker::Peer>> peers_;
};

}  // namespace
}  // namespace shardwise::ucx

void shardwise::shardwise_open_ucx(const UcxRequest& request,
                                   std::shared_ptr<AddressedWire>& wire) {
  wire = std::make_shared<ucx::UcxWire>(ucx::worker_with(ucx::choose_settings(request)));
}

void shardwise::shardwise_ucx_version(std::string& version) { version = ucp_get_version_string(); }
