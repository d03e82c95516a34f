// Work that must be done before the process ends, for an object that the program has not destroyed.
#pragma once

#include <cstdint>
#include <functional>

namespace shardwise {

// Registers work to run at exit, for as long as this object lives. The C library runs its exit
// handlers from the latest to the earliest. So an AtExit that is made after CUDA's initialization
// runs while CUDA is still there.
class AtExit {
 public:
  // The work gets the exit status. What it throws is ignored.
  using Work = std::function<void(int status)>;

  // kLast is for work that waits for other processes to end. It follows all the rest.
  enum class Turn : uint8_t { kInOrder, kLast };

  explicit AtExit(Work work, Turn turn = Turn::kInOrder);
  ~AtExit();
  AtExit(const AtExit&) = delete;

  // Runs the work that this process has registered, the latest first and each at most once, and
  // returns the status to exit with. A process that will end by _exit must call this itself.
  static int run_all(int status);
  // Turns this process's exit status of 0 into 1, after an error that the program was never told
  // of.
  static void fail();

 private:
  Work work_;
};

}  // namespace shardwise
