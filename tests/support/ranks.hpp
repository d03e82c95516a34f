// Runs a test's body in one process for each rank. The test's own process never touches CUDA, so
// that it can go on forking.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <functional>

#include "tests/support/device.hpp"

namespace shardwise::test {

constexpr int kNobody = -1;

struct Job {
  sw_device device = SW_DEVICE_HOST;
  int size = 2;
  // This rank sleeps at each Rank::pause, and each time that it has met the others inside the
  // library, so that they race ahead.
  int held_back = kNobody;
  // This rank is expected to be killed. If it stops, it is killed when the others are done.
  int victim = kNobody;
  double timeout = 120;
};

struct Rank {
  int rank;
  int size;
  sw_device device;
  bool is_held_back;
  // For a communicator of all the ranks.
  sw_comm_options options;

  sw::Comm connect() const;
  void pause() const;
  template <class T>
  T pick(std::initializer_list<T> per_rank) const {
    return per_rank.begin()[rank];
  }
  Values values(std::initializer_list<Values> per_rank) const { return pick(per_rank); }
};

// A failed expectation or an exception in any rank fails the test.
void run_ranks(const Job& job, const std::function<void(const Rank&)>& body);
// The same, on a communicator.
void run_connected(const Job& job, const std::function<void(const Rank&, sw_comm*)>& body);
// Runs the job as it is, and then with each rank in turn held back.
void run_staggered(Job job, const std::function<void(const Rank&, sw_comm*)>& body);

// A value that the test and its ranks all see.
template <class T>
std::shared_ptr<T> make_visible_to_ranks() {
  void* page = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return {new (page) T(), [](T* value) { munmap(value, sizeof(T)); }};
}

}  // namespace shardwise::test
