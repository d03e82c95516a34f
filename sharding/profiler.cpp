#include "sharding/profiler.hpp"

namespace shardwise {
namespace {

constexpr size_t kMaxSpans = 100'000;
constexpr std::array kNames = {"forward", "backward", "gather", "reduce",
                               "norm",    "update",   "offload"};

}  // namespace

std::string Profiler::Span::name() const {
  const char* verb = kNames[static_cast<size_t>(activity)];
  return activity == Activity::kNorm ? verb : cat(verb, " ", index);
}

std::unique_ptr<Event> Profiler::stamp(Stream stream) const {
  std::unique_ptr<Event> event = mesh_.device().make_event(EventKind::kTimed);
  event->record(stream);
  return event;
}

void Profiler::begin(Activity activity, size_t index, Stream stream) {
  const Span span{activity, index};
  open_.insert_or_assign({activity, index},
                         Running{span, mesh_.device().begin_range(cat("shardwise ", span.name())),
                                 timing_ ? stamp(stream) : nullptr});
}

void Profiler::end(Activity activity, size_t index, size_t bytes, Stream stream) {
  Running running = std::move(open_.extract({activity, index}).mapped());
  mesh_.device().end_range(running.range);
  Totals& totals = totals_[static_cast<size_t>(activity)];
  ++totals.count;
  totals.bytes += bytes;
  if (!running.begun) return;
  running.span.bytes = bytes;
  running.ended = stamp(stream);
  queued_.push_back(std::move(running));
  while (!queued_.empty() && queued_.front().begun->wait(0) && queued_.front().ended->wait(0)) {
    collect_oldest();
  }
}

void Profiler::collect() {
  while (!queued_.empty()) {
    mesh_.wait(*queued_.front().begun);
    mesh_.wait(*queued_.front().ended);
    collect_oldest();
  }
}

void Profiler::collect_oldest() {
  Running& running = queued_.front();
  Span span = running.span;
  span.seconds = running.ended->seconds_since(*running.begun);
  if (reference_) span.start = finished_.back().start + running.begun->seconds_since(*reference_);
  totals_[static_cast<size_t>(span.activity)].seconds += span.seconds;
  if (finished_.size() == kMaxSpans) finished_.pop_front();
  finished_.push_back(span);
  reference_ = std::move(running.begun);
  queued_.pop_front();
}

// The trace holds numbers and our own words only, so nothing needs escaping.
std::string Profiler::trace() const {
  const auto event = [&](const std::string& name, size_t row, const std::string& rest) {
    return cat(R"({"name":")", name, R"(","pid":)", mesh_.rank(), R"(,"tid":)", row, ",", rest,
               "}");
  };
  const auto label = [](const std::string& text) {
    return cat(R"("ph":"M","args":{"name":")", text, R"("})");
  };
  std::string json = event("process_name", 0, label(cat("rank ", mesh_.rank())));
  for (size_t row = 0; row < kNames.size(); ++row) {
    json += ",\n" + event("thread_name", row, label(kNames[row]));
  }
  double origin = 0;
  for (const Span& span : finished_) origin = std::min(origin, span.start);
  for (const Span& span : finished_) {
    json += ",\n" + event(span.name(), static_cast<size_t>(span.activity),
                          cat(R"("ph":"X","ts":)", (span.start - origin) * 1e6, R"(,"dur":)",
                              span.seconds * 1e6, R"(,"args":{"bytes":)", span.bytes, "}"));
  }
  return cat("{\"traceEvents\":[\n", json, "\n]}\n");
}

}  // namespace shardwise
