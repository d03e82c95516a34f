#pragma once

#include "core/device.hpp"
#include "core/host/thread_pool.hpp"

namespace shardwise {

// As Device::allocate, on huge pages if it is large.
Memory allocate_on_host(size_t bytes);

class HostDevice final : public Device {
 public:
  explicit HostDevice(int threads) : pool_(std::make_shared<ThreadPool>(threads)) {}

  // Shared, because queued work may outlive the device.
  const std::shared_ptr<ThreadPool>& pool() const { return pool_; }

  DeviceKind kind() const override { return DeviceKind::kHost; }
  int index() const override { return -1; }
  Memory allocate(size_t bytes) override { return allocate_on_host(bytes); }
  Memory allocate_pinned(size_t bytes) override { return allocate(bytes); }
  void copy_now(void* to, const void* from, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes, Stream stream) override;
  void fill(void* data, uint8_t byte, size_t bytes, Stream stream) override;
  void upload(void* to, std::span<const std::byte> values, Stream stream) override;
  void keep(const std::shared_ptr<const void>& owner, Stream stream) override;
  Owner make_stream() override;
  std::unique_ptr<Event> make_event(EventKind kind) override;
  void check(Stream stream) const override;

 private:
  bool can_access(const void* /*data*/) const override { return true; }

  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace shardwise
