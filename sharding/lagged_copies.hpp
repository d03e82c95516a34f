// Lets the host follow a value in device memory without waiting for the device.
//
// Each step copies the value to the host, which looks at the copy a fixed number of steps later. So
// all ranks see the same copy in the same call.
#pragma once

#include "sharding/context.hpp"

namespace shardwise {

template <class T>
class LaggedCopies {
 public:
  LaggedCopies(EngineContext& context, std::span<const T> on_device)
      : ctx_(context),
        on_device_(on_device),
        copies_(ctx_.device().allocate_pinned(kLag * on_device.size_bytes())) {
    for (auto& event : arrived_) event = ctx_.device().make_event();
  }

  // Whether work on the stream is done when its call returns, so that no lag is needed.
  bool is_immediate(Stream stream) const {
    return ctx_.device().has_host_memory() && stream.handle == nullptr;
  }

  // Starts the next copy. They are numbered from 0.
  void record(Stream stream) {
    ctx_.device().copy(slot(recorded_), on_device_.data(), on_device_.size_bytes(), stream);
    arrived_[recorded_++ % kLag]->record(stream);
  }
  size_t recorded() const { return recorded_; }

  // Returns the number of the copy whose turn has come, once it has arrived. Each has one turn.
  std::optional<size_t> take_due(Stream stream) {
    const size_t lag = is_immediate(stream) ? 1 : kLag;
    if (recorded_ < taken_ + lag) return std::nullopt;
    taken_ = recorded_ - lag + 1;
    Event& arrived = *arrived_[(taken_ - 1) % kLag];
    if (!arrived.wait(0)) ctx_.mesh.wait(arrived);
    return taken_ - 1;
  }
  // None of the copies so far will have a turn.
  void drop_all() { taken_ = recorded_; }
  // A copy that has arrived, and is one of the last kLag.
  std::span<const T> operator[](size_t number) const { return {slot(number), on_device_.size()}; }

 private:
  static constexpr size_t kLag = 8;

  T* slot(size_t number) const { return copies_.data<T>() + number % kLag * on_device_.size(); }

  EngineContext& ctx_;
  std::span<const T> on_device_;
  Memory copies_;
  std::array<std::unique_ptr<Event>, kLag> arrived_;
  size_t recorded_ = 0;
  size_t taken_ = 0;
};

}  // namespace shardwise
