// mpi_program MODE: a program with MPI of its own, or with none, for mpirun_test.sh.
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "shardwise/shardwise.hpp"

namespace {

int sum_ranks(sw_comm* comm) {
  int value = sw_comm_rank(comm);
  sw::check(sw_all_reduce(&value, &value, 1, SW_I32, SW_OP_SUM, comm, nullptr));
  return value;
}

sw::Comm make_comm_on(MPI_Comm ranks) {
  const int handle = MPI_Comm_c2f(ranks);
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.mpi_comm = &handle;
  return sw::make_comm(&options);
}

// The two halves of the world have a communicator each, and MPI is whole afterwards.
void own_mpi(int level) {
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, level, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, 0, &half);
  const sw::Comm comm = make_comm_on(half);
  MPI_Comm_free(&half);
  int sum = sum_ranks(comm.get());
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Finalize();
  std::cout << "the halves sum to " + std::to_string(sum) + "\n";
}

// Rank 2 sends to rank 0, which leaves instead. The message must not reach the next communicator.
void go_on_without_a_rank() {
  int value = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &value);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, 0, &pair);
  if (const sw::Comm all = make_comm_on(MPI_COMM_WORLD); rank == 2) {
    usleep(10'000);
    if (sw_send(&value, 1, SW_I32, 0, all.get(), nullptr) == SW_OK) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank < 2) value = sum_ranks(make_comm_on(pair).get());
  if (rank == 0) std::cout << "the pair sums to " + std::to_string(value) + "\n";
  MPI_Finalize();
}

// Rank 1 dies, or returns with its communicator alive.
void lose_a_rank(bool dies) {
  sw_comm* comm = sw::make_comm().release();
  sum_ranks(comm);
  if (sw_comm_rank(comm) != 1) return static_cast<void>(sum_ranks(comm));
  if (dies) usleep(100'000), raise(SIGKILL);
}

// Rank 1 never comes. The others give up, and exit as if all were well.
void outwait_a_rank() {
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.timeout = 5;
  sw_comm* comm = sw::make_comm(&options).release();
  while (sw_comm_rank(comm) == 1) pause();
  if (sw_barrier(comm, nullptr) != SW_OK)
    std::cerr << "error: " + std::string(sw_last_error()) + "\n";
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  try {
    if (mode == "owns") own_mpi(MPI_THREAD_MULTIPLE);
    if (mode == "single") own_mpi(MPI_THREAD_SINGLE);
    if (mode == "goes-on") go_on_without_a_rank();
    if (mode == "stalls") outwait_a_rank();
    if (mode == "dies" || mode == "returns") lose_a_rank(mode == "dies");
  } catch (const std::exception& error) {
    std::cerr << "error: " + std::string(error.what()) + "\n";
    return 1;
  }
}
