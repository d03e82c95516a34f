// The host's events and allocations.
#include "core/host/host_device.hpp"

#include <sys/mman.h>

#include <future>

#include "core/host/pages.hpp"
#include "core/interruption.hpp"

namespace shardwise {
namespace {

// An event on a host stream. If the stream has failed, whatever waits for the event gets that
// error.
class HostEvent final : public Event {
 public:
  explicit HostEvent(EventKind kind) : is_timed_(kind == EventKind::kTimed) {}

  void record(Stream stream) override {
    reached_ = {};
    if (is_timed_) recorded_ = Clock::now();  // Reading the clock slows a tiny collective by 20%.
    if (stream.handle == nullptr) return;
    try {
      const auto promise = std::make_shared<std::promise<Clock::time_point>>();
      HostStream::from(stream).push(
          [promise] { promise->set_value(Clock::now()); },
          [promise](const std::exception_ptr& failure) { promise->set_exception(failure); });
      reached_ = promise->get_future();
    } catch (const std::bad_alloc&) {
      // The earlier work is under way, so the order is kept by waiting for it here.
      HostStream::from(stream).wait(HUGE_VAL);
    }
  }

  void hold(Stream stream) override {
    if (!reached_.valid()) return;
    const auto wait = [reached = reached_] {
      wait_for_own_thread([&](double seconds) { return is_ready(reached, seconds); });
      reached.get();
    };
    if (stream.handle == nullptr) return wait();
    try {
      // A stream that has failed waits too. Whoever waits for it may next free what the other uses.
      HostStream::from(stream).push(
          wait, [reached = reached_](const std::exception_ptr& /*failure*/) { reached.wait(); });
    } catch (const std::bad_alloc&) {
      // The wait could not be queued, so the order is kept by waiting here.
      wait();
    }
  }

  bool wait(double seconds) override {
    if (!reached_.valid()) return true;
    if (!is_ready(reached_, seconds)) return false;
    reached_.get();
    return true;
  }

  double seconds_since(Event& earlier) override {
    return std::chrono::duration<double>(time() - static_cast<HostEvent&>(earlier).time()).count();
  }

 private:
  static bool is_ready(const std::shared_future<Clock::time_point>& reached, double seconds) {
    return reached.wait_until(Deadline(seconds).end()) == std::future_status::ready;
  }

  Clock::time_point time() const { return reached_.valid() ? reached_.get() : recorded_; }

  bool is_timed_;
  Clock::time_point recorded_;
  // The time at which the stream reaches the event. It is not valid if the record needed no wait.
  std::shared_future<Clock::time_point> reached_;
};

}  // namespace

Memory allocate_on_host(size_t bytes) {
  if (bytes < kHugePage) {
    constexpr std::align_val_t kAligned{Device::kAlignment};
    void* data = std::memset(operator new(bytes, kAligned), 0, bytes);
    return {Owner(data, [](void* memory) { operator delete(memory, kAligned); }), bytes};
  }
  // Arrays that a kernel walks together must not all start in the same cache set.
  static std::atomic<size_t> allocations = 0;
  const size_t stagger = allocations++ % 16 * 5 * Device::kAlignment;
  const size_t mapped = plus(bytes, stagger);
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_system(cat("allocate ", bytes, " bytes"));
  madvise(base, mapped, MADV_HUGEPAGE);
  return {Owner(static_cast<std::byte*>(base) + stagger, [=](void*) { munmap(base, mapped); }),
          bytes};
}

std::unique_ptr<Event> HostDevice::make_event(EventKind kind) {
  return std::make_unique<HostEvent>(kind);
}

}  // namespace shardwise
