// The backward passes that a rank has begun, kept where the others can read them. Each has a
// *position*, a number that says where in its program the rank was.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace shardwise {

// It may lie in shared memory, and starts as zeros. Only its own rank adds to it.
class PassLog {
 public:
  // How many passes a rank may have missed.
  static constexpr size_t kKept = 16;

  struct Copy {
    uint64_t count = 0;
    std::array<uint64_t, kKept> positions = {};

    // Whether the pass after the first `earlier` ones was begun before `position`.
    bool has_begun(uint64_t earlier, uint64_t position) const {
      return count > earlier && count - earlier <= kKept && positions[earlier % kKept] < position;
    }
  };

  void add(uint64_t position) {
    positions_[count_ % kKept] = position;
    ++count_;
  }
  Copy copy() const {
    Copy values{.count = count_};
    for (size_t i = 0; i < kKept; ++i) values.positions[i] = positions_[i];
    return values;
  }

 private:
  std::atomic<uint64_t> count_;
  std::array<std::atomic<uint64_t>, kKept> positions_;
};

}  // namespace shardwise
