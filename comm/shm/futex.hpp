// A word in shared memory on which the threads of any process can sleep.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

namespace shardwise::shm {

// A waker writes its flag and then reads the word, and a sleeper writes the word and then reads the
// flag. With a full fence between the two steps of each, at least one sees the other's write, so no
// wake-up is lost. A wake-up with no sleeper costs no system call.
class Futex {
 public:
  // Announces a sleep. The caller must then check its condition once more.
  uint32_t take_ticket() {
    const uint32_t ticket = word_.fetch_or(1) | 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ticket;
  }
  // Sleeps for less than a second, unless there has been a wake-up since the ticket was taken.
  void sleep(uint32_t ticket, double seconds) {
    const timespec timeout{0, static_cast<long>(seconds * 1e9)};
    syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &timeout, nullptr, 0);
  }
  void wake_all() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    uint32_t word = word_.load(std::memory_order_relaxed);
    if (word % 2 == 1 && word_.compare_exchange_strong(word, word + 1)) {
      syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
  }

 private:
  // Its lowest bit is set while any thread sleeps.
  std::atomic<uint32_t> word_;
};

}  // namespace shardwise::shm
