// Runs a test's body in one process for each rank. The test's own process never touches CUDA, so
// that it can go on forking.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <functional>

#include "core/host/descriptor.hpp"
#include "tests/support/device.hpp"

namespace shardwise::test {

constexpr int kNobody = -1;
// A rank that relied on this timeout to notice something would count as hung.
constexpr double kForever = 1e6;

struct Job {
  sw_device device = SW_DEVICE_HOST;
  int size = 2;
  // This rank sleeps at each Rank::pause, and each time that it has met the others inside the
  // library, so that they race ahead.
  int held_back = kNobody;
  // This rank is expected to be killed. If it stops, it is killed when the others are done.
  int victim = kNobody;
  double timeout = 120;
  // Each rank's machine, which it only pretends to be on. Empty: they share one, or under
  // tests/on-machines they take turns at its namespaces.
  std::vector<int> machines = {};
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

// What mpi_main.cpp replaces, to use the processes that mpirun has started in place of forks.
struct Harness {
  std::function<void(const Job&, const std::function<void(const Rank&)>&)> run;
  // Zeroed.
  std::function<void*(size_t bytes)> map_for_all;
};
Harness& harness();
// In the rank's own process.
void act(const Rank& rank, const std::function<void(const Rank&)>& body);

// A value that the test and its ranks all see. It starts as zeros.
template <class T>
std::shared_ptr<T> make_visible_to_ranks() {
  return {static_cast<T*>(harness().map_for_all(sizeof(T))),
          [](T* value) { munmap(value, sizeof(T)); }};
}

// How many namespaces tests/on-machines has made, or 0.
int test_machines();

// Whether the suite is being run over the transport that joins only the GPUs of one machine.
inline bool is_over_p2p() {
  const char* transport = std::getenv("SHARDWISE_TRANSPORT");
  return transport != nullptr && std::string_view(transport) == "p2p";
}

// A job whose ranks take turns at two machines: those of tests/on-machines, or else pretended ones.
inline Job on_two_machines(sw_device device, int size) {
  Job job{device, size};
  for (int rank = 0; rank < size && test_machines() == 0; ++rank) job.machines.push_back(rank % 2);
  return job;
}

// A port of loopback that no other process is given for as long as this lives.
class ReservedPort {
 public:
  ReservedPort();
  int number() const { return number_; }

 private:
  Descriptor holder_;
  int number_;
};

// Runs `body` in a process that has a /dev/shm and a /tmp of its own. Returns false if this user
// may not make them.
bool with_private_folders(const char* size, const std::function<void()>& body);

}  // namespace shardwise::test
