// Runs the suites in the processes that mpirun has started, as a program that owns MPI would. A job
// takes the first of them, and the others wait.
#include <fcntl.h>
#include <mpi.h>

#include <thread>

#include "core/text.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

int world_rank = 0;
int world_size = 0;

// MPI's own barrier would spin, on cores that the job needs.
void sleep_until_all_are_here() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void run_in_place(const Job& job, const std::function<void(const Rank&)>& body) {
  ASSERT_LE(job.size, world_size);
  ASSERT_EQ(job.victim, kNobody);
  static std::vector<MPI_Comm> by_size = [] {
    std::vector<MPI_Comm> comms(world_size + 1);
    for (int size = 1; size <= world_size; ++size) {
      MPI_Comm_split(MPI_COMM_WORLD, world_rank < size ? 0 : MPI_UNDEFINED, 0, &comms[size]);
    }
    return comms;
  }();
  if (world_rank < job.size) {
    const int handle = MPI_Comm_c2f(by_size[job.size]);
    sw_comm_options options = SW_COMM_OPTIONS_INIT;
    options.device = job.device;
    options.timeout = job.timeout;
    options.mpi_comm = &handle;
    act({world_rank, job.size, job.device, world_rank == job.held_back, options}, body);
  }
  // A test may now take different ways in different processes.
  if (testing::Test::HasFailure()) std::fflush(nullptr), MPI_Abort(MPI_COMM_WORLD, 1);
  sleep_until_all_are_here();
}

// The "machines" are all on this one.
void* map_for_all(size_t bytes) {
  const Descriptor own(memfd_create("test", 0));
  EXPECT_EQ(ftruncate(own.get(), static_cast<off_t>(bytes)), 0);
  std::array<int, 2> first = {getpid(), own.get()};
  MPI_Bcast(first.data(), 2, MPI_INT, 0, MPI_COMM_WORLD);
  const Descriptor file(open(cat("/proc/", first[0], "/fd/", first[1]).c_str(), O_RDWR));
  sleep_until_all_are_here();
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
}

}  // namespace
}  // namespace shardwise::test

int main(int argc, char** argv) {
  using namespace shardwise::test;
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  harness() = {run_in_place, map_for_all};
  if (world_rank > 0) GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
