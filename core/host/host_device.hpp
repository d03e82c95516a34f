// The host as a Device. A stream is a HostStream, and the kernels share a pool of threads.
#pragma once

#include <cstring>

#include "core/host/host_stream.hpp"
#include "core/host/thread_pool.hpp"

namespace shardwise {

// Allocates zeroed memory that is aligned to Device::kAlignment, on huge pages if it is large.
Memory allocate_on_host(size_t bytes);

class HostDevice final : public Device {
 public:
  explicit HostDevice(int threads) : Device(-1), pool_(std::make_shared<ThreadPool>(threads)) {}

  // The pool is shared, because queued work may outlive the device.
  const std::shared_ptr<ThreadPool>& pool() const { return pool_; }

  Memory allocate(size_t bytes) override { return allocate_on_host(bytes); }
  Memory allocate_pinned(size_t bytes) override { return allocate(bytes); }

  void copy_now(void* to, const void* from, size_t bytes) override { copy(to, from, bytes, {}); }
  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    if (bytes > 0 && to != from) submit(stream, [=] { std::memcpy(to, from, bytes); });
  }
  void fill(void* data, uint8_t byte, size_t bytes, Stream stream) override {
    if (bytes > 0) submit(stream, [=] { std::memset(data, byte, bytes); });
  }
  void upload(void* to, std::span<const std::byte> values, Stream stream) override {
    submit(stream, [to, kept = std::vector(values.begin(), values.end())] {
      std::copy(kept.begin(), kept.end(), static_cast<std::byte*>(to));
    });
  }
  void keep(const std::shared_ptr<const void>& owner, Stream stream) override {
    submit(stream, [owner] {});
  }

  Owner make_stream() override {
    return {new HostStream, [](void* stream) { delete static_cast<HostStream*>(stream); }};
  }
  std::unique_ptr<Event> make_event(EventKind kind) override;
  void check(Stream stream) const override {
    if (stream.handle != nullptr) HostStream::from(stream);
  }

 private:
  bool can_access(const void* /*data*/) const override { return true; }

  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace shardwise
