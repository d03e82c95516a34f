// The base class of the transports on host memory. They implement blocking calls, which this class
// runs at once, or queues on a host stream.
#pragma once

#include "comm/transport.hpp"
#include "core/host/host_stream.hpp"

namespace shardwise {

class HostTransport : public Transport {
 public:
  virtual HealthMonitor& health() = 0;

  void run(const Collective& call, Stream stream) final {
    if (stream.handle == nullptr) return run_now(call);
    queue(stream, [this, call] { run_now(call); });
  }

  void exchange(const Exchange& exchange, Stream stream) final {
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

  virtual void run_now(const Collective& call) = 0;
  virtual void exchange_now(const Exchange& exchange) = 0;

 private:
  int rank_;
};

}  // namespace shardwise
