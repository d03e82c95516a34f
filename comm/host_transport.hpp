// The base class of the transports on host memory. They implement blocking calls, which this class
// runs at once, or queues on a host stream.
#pragma once

#include "comm/call_progress.hpp"
#include "comm/messages/messenger.hpp"
#include "comm/transport.hpp"
#include "core/host/host_stream.hpp"

namespace shardwise {

class HostTransport : public Transport {
 public:
  virtual HealthMonitor& health() = 0;
  const std::shared_ptr<messages::Messenger>& messenger() const { return messenger_; }
  // From now on the collectives are counted there.
  void count_in(CallProgress& progress) { progress_ = &progress; }

  void run(const Collective& call, Stream stream) final {
    if (stream.handle == nullptr) return run_counted(call);
    queue(stream, [this, call] { run_counted(call); });
  }

  void exchange(const Exchange& exchange, Stream stream) final {
    if (stream.handle == nullptr) return exchange_now(exchange);
    queue(stream, [this, exchange] { exchange_now(exchange); });
  }

  void agree(const std::string& label, Stream stream) final { run(barrier(label), stream); }

 protected:
  // Runs `work` in the order of `stream`. If the stream drops it because of an earlier error, all
  // ranks fail: this rank's next call would otherwise be paired with the wrong call of the others.
  template <class Work>
  void queue(Stream stream, Work work) {
    if (stream.handle == nullptr) return work();
    HostStream::from(stream).push(std::move(work), [this](const std::exception_ptr& cause) {
      const Error error = as_error(cause);
      health().fail_all(error.is_fatal() ? error.status() : Status::kSystem,
                        cat("rank ", rank_, " skipped a call, because earlier work on its stream ",
                            "failed: ", error.what()));
    });
  }

  explicit HostTransport(int rank) : rank_(rank) {}

  // A derived class calls this in its constructor.
  void open_messenger(int size, HealthMonitor& health, std::unique_ptr<messages::Link> link) {
    messenger_ = std::make_shared<messages::Messenger>(rank_, size, health, std::move(link));
  }

  virtual void run_now(const Collective& call) = 0;
  // Records an exchange that is not a collective in this rank's history.
  virtual void begin(const Exchange& exchange) = 0;

 private:
  // A call that throws has failed the communicator, whose count then no longer matters.
  void run_counted(const Collective& call) {
    if (progress_ != nullptr) progress_->begin(call.label);
    run_now(call);
    if (progress_ != nullptr) progress_->end();
  }

  void exchange_now(const Exchange& exchange) {
    if (exchange.label.empty() && exchange.transfers.empty()) return;
    if (exchange.label.empty()) begin(exchange);
    messenger_->run(exchange, [&] { run_now(barrier(exchange.label)); });
  }

  int rank_;
  CallProgress* progress_ = nullptr;
  std::shared_ptr<messages::Messenger> messenger_;
};

}  // namespace shardwise
