// Counts what an engine does, marks it for the device's profiler and, on request, times it.
#pragma once

#include <deque>
#include <map>

#include "sharding/mesh.hpp"

namespace shardwise {

// As sw_phase.
enum class Activity : uint8_t { kForward, kBackward, kGather, kReduce, kNorm, kUpdate, kOffload };

class Profiler {
 public:
  struct Totals {
    uint64_t count = 0;
    uint64_t bytes = 0;
    double seconds = 0;
  };

  explicit Profiler(const Mesh& mesh) : mesh_(mesh) {}
  void set_timing(bool on) { timing_ = on; }
  bool is_timing() const { return timing_; }

  // A span is the work that is queued between `begin` and `end`. `index` is that of its unit or
  // bucket.
  void begin(Activity activity, size_t index, Stream stream);
  void end(Activity activity, size_t index, size_t bytes, Stream stream);
  template <class Work>
  void measure(Activity activity, size_t index, size_t bytes, Stream stream, const Work& work) {
    begin(activity, index, stream);
    work();
    end(activity, index, bytes, stream);
  }

  // Waits for the spans that have been ended, and adds their times to the totals.
  void collect();
  const Totals& totals(Activity activity) const { return totals_[static_cast<size_t>(activity)]; }
  // The finished spans, in Chrome's trace event format.
  std::string trace() const;

 private:
  struct Span {
    Activity activity;
    size_t index;
    size_t bytes = 0;
    double start = 0;
    double seconds = 0;

    std::string name() const;
  };
  struct Running {
    Span span;
    uint64_t range;
    std::unique_ptr<Event> begun = nullptr;
    std::unique_ptr<Event> ended = nullptr;
  };

  std::unique_ptr<Event> stamp(Stream stream) const;
  void collect_oldest();

  const Mesh& mesh_;
  bool timing_ = false;
  std::array<Totals, 7> totals_;
  std::map<std::pair<Activity, size_t>, Running> open_;
  std::deque<Running> queued_;
  std::deque<Span> finished_;
  // The start of the latest finished span. A GPU's times are precise only between close events.
  std::unique_ptr<Event> reference_;
};

}  // namespace shardwise
