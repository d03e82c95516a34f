// Memory, streams and events: all that the layers above know of a host or a GPU.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/buffer.hpp"
#include "core/module.hpp"

namespace shardwise {

enum class DeviceKind : uint8_t { kHost, kCuda };

// A queue of work: a cudaStream_t on a GPU, and a HostStream* on the host. On the host, work on the
// null stream runs at once.
struct Stream {
  void* handle = nullptr;
};

// Owns any resource, and frees it with its own deleter.
using Owner = std::unique_ptr<void, std::function<void(void*)>>;

// Owns an allocation in host or device memory.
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

// An allocation that has several owners. Each copy is one.
class SharedMemory {
 public:
  SharedMemory() = default;
  explicit SharedMemory(Memory memory)
      : data_(memory.data()),
        bytes_(memory.bytes()),
        owner_(std::make_shared<const Memory>(std::move(memory))) {}

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  // A range of it, which keeps all of it alive.
  Memory part(size_t offset, size_t bytes) const {
    return {Owner(data_ + offset, [owner = owner_](void* /*data*/) {}), bytes};
  }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  std::shared_ptr<const Memory> owner_;
};

// A point in a stream. Until it is first recorded, it counts as reached.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  // Makes later work on `stream` wait for the latest record, as cudaStreamWaitEvent does.
  virtual void hold(Stream stream) = 0;
  // Makes later work on `after` wait for the work that is now on `before`.
  virtual void relay(Stream before, Stream after) {
    record(before);
    hold(after);
  }
  // Returns whether the point was reached within `seconds`.
  virtual bool wait(double seconds) = 0;
  // Returns the time between two events. Both must be kTimed, and have been reached.
  virtual double seconds_since(Event& earlier) = 0;
};

// What an event can do besides ordering streams. kTimed can measure time. kLasting orders work
// across the edge of a CUDA graph, because each replay records it and waits for it again. Without
// that, a record in a capture orders only work in the same capture.
enum class EventKind : uint8_t { kPlain, kTimed, kLasting };

class Device {
 public:
  static constexpr size_t kAlignment = 256;
  using SharingHandle = std::array<std::byte, 64>;

  explicit Device(int index) : index_(index) {}
  virtual ~Device() = default;

  // The GPU's index, or -1 for the host.
  int index() const { return index_; }
  DeviceKind kind() const { return index_ < 0 ? DeviceKind::kHost : DeviceKind::kCuda; }
  std::string name() const { return index() < 0 ? "the host" : cat("GPU ", index()); }
  // Returns bytes that identify the device in every process, whatever its index there.
  virtual std::string identity() const { return name(); }
  // Whether the host can read and write its memory directly.
  bool has_host_memory() const { return kind() == DeviceKind::kHost; }

  // Allocates zeroed device memory, aligned to kAlignment. It may wait for the device, so it is for
  // set-up.
  virtual Memory allocate(size_t bytes) = 0;
  // Allocates zeroed host memory that the device can address, and can copy in the background.
  virtual Memory allocate_pinned(size_t bytes) = 0;
  // Lets the device copy to and from other host memory at full speed, while the result lives.
  // Returns null if it has no need of that, or cannot.
  virtual Owner pin(void* /*data*/, size_t /*bytes*/) { return nullptr; }
  // Copies between host and device memory, and blocks until that is done. It is ordered with no
  // stream, so it is for set-up and reports.
  virtual void copy_now(void* to, const void* from, size_t bytes) = 0;

  // Returns a handle with which other processes on the machine may map a whole allocation.
  virtual std::optional<SharingHandle> share(void* /*allocation*/) { return std::nullopt; }
  // Maps another process's allocation, or returns null if this device cannot reach it.
  virtual Owner map(const SharingHandle& /*handle*/) { return nullptr; }

  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) = 0;
  virtual void fill(void* data, uint8_t byte, size_t bytes, Stream stream) = 0;
  void zero(void* data, size_t bytes, Stream stream) { fill(data, 0, bytes, stream); }
  // Queues a copy of a few host values, which it reads before it returns. It never waits for the
  // device.
  virtual void upload(void* to, std::span<const std::byte> values, Stream stream) = 0;

  // Keeps `owner`, which owns device memory, alive until the work that is now on `stream` is done.
  virtual void keep(const std::shared_ptr<const void>& owner, Stream stream) = 0;

  // Makes a stream whose work runs concurrently with that of all other streams.
  virtual Owner make_stream() = 0;
  virtual std::unique_ptr<Event> make_event(EventKind kind = EventKind::kPlain) = 0;
  // Returns a number that identifies the graph capture that a stream is in, or 0 if it is in none.
  virtual uint64_t capture_of(Stream /*stream*/) const { return 0; }

  // Begin and end a named range for the device's profiler, if it has one.
  virtual uint64_t begin_range(const std::string& /*name*/) { return 0; }
  virtual void end_range(uint64_t /*range*/) {}

  // Throw if the device cannot use a caller's stream or buffer. `what` names the buffer in the
  // error.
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

  int index_;
};

// Which device to open.
struct DeviceChoice {
  DeviceKind kind = DeviceKind::kHost;
  // The GPU's index. -1 means the GPU of `local_rank`, or the current one if that is -1 too.
  int index = -1;
  int local_rank = -1;
  // The host's kernel threads. 0 means this process's share of the cores among `local_size` ranks.
  int threads = 0;
  int local_size = 1;
};

std::shared_ptr<Device> open_device(const DeviceChoice& choice);

// Returns a line of text for each GPU. Throws kUnavailable with the reason if there is none.
std::vector<std::string> describe_gpus();

// Returns a phrase that names two GPUs without peer access, or an empty string if all have it.
std::string find_unreachable_gpus();

// Whether this library has initialized CUDA.
bool has_used_cuda();

// The CUDA module's entry points behind the functions above.
SW_MODULE_API void shardwise_open_gpu(const DeviceChoice& choice, std::shared_ptr<Device>& device);
SW_MODULE_API void shardwise_find_unreachable_gpus(std::string& pair);
SW_MODULE_API void shardwise_describe_gpus(std::vector<std::string>& lines);

}  // namespace shardwise
