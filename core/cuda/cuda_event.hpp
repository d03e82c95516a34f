// An Event on a GPU.
//
// CUDA treats an event that is recorded during graph capture as an edge of that graph: only the
// same capture can wait for it, and a replay does not record it. So a lasting event has two CUDA
// events. `within_capture_` is that edge. `event_` is recorded and waited for by external nodes of
// the graph, which run at each replay, so that work outside the graph can be ordered with it.
#pragma once

#include "core/cuda/runtime.hpp"
#include "core/deadline.hpp"
#include "core/timeouts.hpp"

namespace shardwise::cuda {

class CudaEvent final : public Event {
 public:
  CudaEvent(int index, EventKind kind) : index_(index) {
    const OnDevice scope(index_);
    const auto create = [&](cudaEvent_t& event) {
      const unsigned flags = kind == EventKind::kTimed ? cudaEventDefault : cudaEventDisableTiming;
      check(cudaEventCreateWithFlags(&event, flags), "create an event");
    };
    create(event_);
    if (kind == EventKind::kLasting) create(within_capture_);
  }
  ~CudaEvent() override {
    cudaEventDestroy(event_);
    if (is_lasting()) cudaEventDestroy(within_capture_);
  }

  void record(Stream stream) override {
    const OnDevice scope(index_);
    capture_ = capture_of(stream);
    if (capture_ != 0 && is_lasting()) {
      check(cudaEventRecordWithFlags(event_, native(stream), cudaEventRecordExternal),
            "record an event in a graph");
    }
    check(cudaEventRecord(latest(), native(stream)), "record an event");
  }

  void hold(Stream stream) override {
    const OnDevice scope(index_);
    const uint64_t capture = capture_of(stream);
    if (capture == capture_) return make_wait(stream, latest());
    if (is_lasting()) make_wait(stream, event_, capture != 0 ? cudaEventWaitExternal : 0);
  }

  // If `before` is being captured, this also adds `after` to that capture.
  void relay(Stream before, Stream after) override {
    const OnDevice scope(index_);
    record(before);
    make_wait(after, latest());
  }

  // Polls the event, since CUDA has no wait with a time limit.
  bool wait(double seconds) override {
    if (capture_ != 0 && !is_lasting()) return true;
    const OnDevice scope(index_);
    const Deadline deadline(seconds);
    const Deadline yielding(timeouts::kEventYield);
    cudaError_t state = query();
    for (; state == cudaErrorNotReady; state = query()) {
      if (deadline.passed()) return false;
      if (yielding.passed()) sleep_seconds(timeouts::kEventPoll);
      std::this_thread::yield();
    }
    check(state, "finish the work on a stream");
    return true;
  }

  double seconds_since(Event& earlier) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<CudaEvent&>(earlier).event_, event_),
          "read the time of an event");
    return milliseconds / 1e3;
  }

 private:
  bool is_lasting() const { return within_capture_ != nullptr; }
  cudaEvent_t latest() const { return capture_ != 0 && is_lasting() ? within_capture_ : event_; }

  static void make_wait(Stream stream, cudaEvent_t event, unsigned flags = 0) {
    check(cudaStreamWaitEvent(native(stream), event, flags), "make a stream wait");
  }

  // Queries the event in the relaxed capture mode. In the default mode, a query on any thread would
  // invalidate a capture that is under way.
  cudaError_t query() const {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t state = cudaEventQuery(event_);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return state;
  }

  int index_;
  cudaEvent_t event_ = nullptr;
  cudaEvent_t within_capture_ = nullptr;
  // The capture in which the event was last recorded, or 0 if it was recorded outside any.
  uint64_t capture_ = 0;
};

}  // namespace shardwise::cuda
