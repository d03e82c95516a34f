// Memory, streams and events: all that the layers above know of a host or a GPU.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/buffer.hpp"
#include "core/module.hpp"

namespace shardwise {

enum class DeviceKind : uint8_t { kHost, kCuda };

// A cudaStream_t, or a HostStream* where null means "now".
struct Stream {
  void* handle = nullptr;
};

using Owner = std::unique_ptr<void, std::function<void(void*)>>;

class Memory {
 public:
  Memory() = default;
  Memory(Owner owner, size_t bytes) : owner_(std::move(owner)), bytes_(bytes) {}

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(owner_.get());
  }
  size_t bytes() const { return bytes_; }

 private:
  Owner owner_;
  size_t bytes_ = 0;
};

// A point in a stream. Until it is first recorded, it counts as reached.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  // Holds back later work on `stream` until the point recorded last is reached.
  virtual void hold(Stream stream) = 0;
  // Later work on `after` waits for the work now on `before`.
  virtual void relay(Stream before, Stream after) {
    record(before);
    hold(after);
  }
  // Returns whether the point was reached within `seconds`.
  virtual bool wait(double seconds) = 0;
  // Both events are timed, and have been reached.
  virtual double seconds_since(Event& earlier) = 0;
};

// A record that is captured in a graph holds back only work in the same capture, and only such a
// record holds that work back. A lasting event is recorded and waited for at each replay too.
enum class EventKind : uint8_t { kPlain, kTimed, kLasting };

class Device {
 public:
  static constexpr size_t kAlignment = 256;

  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  // -1 for the host.
  virtual int index() const = 0;
  std::string name() const { return index() < 0 ? "the host" : cat("GPU ", index()); }
  // The same in all processes that use it, whatever its index there.
  virtual std::string identity() const { return name(); }
  // Whether the host can read and write its memory directly.
  bool has_host_memory() const { return kind() == DeviceKind::kHost; }

  // Zeroed and aligned to kAlignment. May wait for the device, so it is for set-up.
  virtual Memory allocate(size_t bytes) = 0;
  // The same in host memory, which the device can use too and copies in the background.
  virtual Memory allocate_pinned(size_t bytes) = 0;
  // Copies between host and device memory at once, in order with no stream. For set-up and reports.
  virtual void copy_now(void* to, const void* from, size_t bytes) = 0;

  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) = 0;
  virtual void fill(void* data, uint8_t byte, size_t bytes, Stream stream) = 0;
  void zero(void* data, size_t bytes, Stream stream) { fill(data, 0, bytes, stream); }
  // For a few host values, which are read before it returns. Never waits for the device.
  virtual void upload(void* to, std::span<const std::byte> values, Stream stream) = 0;

  // Keeps `owner` of device memory alive for the work now on `stream`.
  virtual void keep(const std::shared_ptr<const void>& owner, Stream stream) = 0;

  // Its work runs beside that of all other streams.
  virtual Owner make_stream() = 0;
  virtual std::unique_ptr<Event> make_event(EventKind kind = EventKind::kPlain) = 0;
  // Tells apart the graphs that streams are captured in; 0 for a stream that runs its work.
  virtual uint64_t capture_of(Stream /*stream*/) const { return 0; }

  // Marks the calls in between for the device's profiler, if it has one.
  virtual uint64_t begin_range(const std::string& /*name*/) { return 0; }
  virtual void end_range(uint64_t /*range*/) {}

  // Throw for what a caller passed, if the device could not use it.
  virtual void check(Stream stream) const = 0;
  void check(ConstBuffer buffer, std::string_view what) const {
    if (times(buffer.count, size_of(buffer.dtype)) == 0) return;
    require(buffer.data != nullptr, what, " is NULL");
    require((reinterpret_cast<uintptr_t>(buffer.data) & (size_of(buffer.dtype) - 1)) == 0, what,
            " is not aligned to its ", size_of(buffer.dtype), "-byte elements");
    if (!can_access(buffer.data)) fail(Status::kArgument, what, " is not memory of ", name());
  }

  template <class T>
  Memory allocate_copy(const std::vector<T>& values) {
    Memory memory = allocate(values.size() * sizeof(T));
    copy_now(memory.data(), values.data(), memory.bytes());
    return memory;
  }

 private:
  virtual bool can_access(const void* data) const = 0;
};

struct DeviceChoice {
  DeviceKind kind = DeviceKind::kHost;
  // The GPU; -1 for that of `local_rank`, or for the current one if that is -1 too.
  int index = -1;
  int local_rank = -1;
  // Host threads; 0 for this process's share of the cores among `local_size` ranks.
  int threads = 0;
  int local_size = 1;
};

std::shared_ptr<Device> open_device(const DeviceChoice& choice);

// A line for each GPU. Throws kUnavailable with the reason if there is none.
std::vector<std::string> describe_gpus();

// Two GPUs without peer access, in words. Empty if there are none.
std::string find_unreachable_gpus();

// Whether this library has initialized CUDA.
bool has_used_cuda();

SW_MODULE_API void shardwise_open_gpu(const DeviceChoice& choice, std::shared_ptr<Device>& device);
SW_MODULE_API void shardwise_find_unreachable_gpus(std::string& pair);
SW_MODULE_API void shardwise_describe_gpus(std::vector<std::string>& lines);

}  // namespace shardwise
