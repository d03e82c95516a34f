// At stage 3 on the host, gives the system the pages of gradient memory that is idle until the next
// backward pass, so that the activations can have them.
//
// Taking them again costs time. That buys a lower peak only if the program's own memory is higher
// when a backward pass begins than when it ends. So from the second pass on this class compares the
// most that it has seen at each of those two points.
#pragma once

#include <atomic>
#include <set>

#include "sharding/context.hpp"

namespace shardwise {

class IdlePages {
 public:
  explicit IdlePages(EngineContext& context) : ctx_(context) {}

  bool is_on() const { return ctx_.device().has_host_memory() && ctx_.config.lends_idle_memory(); }

  // At any call of a backward pass, and at its end, which leaves so many bytes idle.
  void note_pass();
  void end_pass(size_t idle_bytes);
  bool are_wanted() const { return is_on() && (passes_ < 2 || peaks_at_start_); }

  // Gives back the huge pages in a range, on the engine's stream.
  void give_back(Buffer range, bool is_shared);
  // Notes shared memory whose pages another class gives back.
  void note_given_back(Buffer range);
  // Readies a range for the writes that follow on `stream`. It only saves time.
  void take(ConstBuffer range, Stream stream);

 private:
  // On a stream.
  void take_now(std::byte* page);

  EngineContext& ctx_;
  // The shared huge pages that are given back. Private memory gets huge pages by itself.
  std::set<std::byte*, std::less<>> absent_;
  // How many more of those are taken as small pages, since a huge one was slow to come.
  std::atomic<int> small_to_come_ = 0;
  uint64_t passes_ = 0;
  // The program's memory when this pass began, if it was measured, and the most of any pass.
  std::optional<size_t> at_start_;
  size_t most_at_start_ = 0;
  size_t most_at_end_ = 0;
  bool peaks_at_start_ = false;
};

}  // namespace shardwise
