// What a job costs to start as it grows, and how soon it learns that a rank has died.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <thread>

#include "shardwise/shardwise.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

constexpr int kTurns = 7;

double now(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

// Runs a job whose ranks each measure a time, and returns the longest.
template <class Measure>
double longest_of(int ranks, const Measure& measure) {
  const auto be_rank = [&](int /*rank*/, sw_bytes* result) {
    const sw::Comm comm = sw::make_comm();
    double time = measure(comm.get());
    sw::check(sw_all_reduce(&time, &time, 1, SW_F64, SW_OP_MAX, comm.get(), nullptr));
    return static_cast<int>(sw_bytes_append(result, &time, sizeof time));
  };
  sw_bytes* result = nullptr;
  sw::check(sw::spawn(be_rank, ranks, nullptr, &result));
  double time = 0;
  std::memcpy(&time, sw_bytes_data(sw::Bytes(result).get()), sizeof time);
  return time;
}

// The processor time of a rank, from its fork to the end of its first step.
double start_and_step(sw_comm* comm) {
  const int64_t count = 4096;
  sw_param param{};
  param.name = "w";
  param.dtype = SW_F32;
  param.ndim = 1;
  param.shape = &count;
  const sw::Engine engine = sw::make_engine(comm, {param});
  sw::check(
      sw_engine_add_grad(engine.get(), 0, std::vector<float>(count, 1).data(), SW_F32, nullptr));
  sw::check(sw_engine_backward_end(engine.get(), nullptr));
  sw::check(sw_engine_step(engine.get(), nullptr, nullptr));
  return now(CLOCK_PROCESS_CPUTIME_ID);
}

// The last rank is a child of rank 0, so that its death does not end the job.
double notice_death(sw_comm* comm) {
  const std::string job = std::string("victim of ") + std::getenv("MASTER_PORT");
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  options.job = job.c_str();
  options.size = sw_comm_size(comm) + 1;
  const bool is_victim = sw_comm_rank(comm) == 0 && fork() == 0;
  options.rank = is_victim ? options.size - 1 : sw_comm_rank(comm);
  const sw::Comm all = sw::make_comm(&options);
  double death = now(CLOCK_MONOTONIC) + 0.2 + 1e-4 * (getpid() * 137 % 500);
  sw::check(sw_broadcast(&death, &death, 1, SW_F64, 0, all.get(), nullptr));
  if (is_victim) {
    std::this_thread::sleep_for(std::chrono::duration<double>(death - now(CLOCK_MONOTONIC)));
    raise(SIGKILL);
  }
  if (sw_barrier(all.get(), nullptr) != SW_ERROR_PEER) throw std::runtime_error("it was missed");
  return now(CLOCK_MONOTONIC) - death;
}

}  // namespace
}  // namespace shardwise::bench

int main() try {
  using namespace shardwise::bench;
  setenv("SHARDWISE_LOG", "off", 1);
  std::printf("ranks  busiest rank (ms)  whole job (ms)  death to error, worst (ms)\n");
  for (const int ranks : {4, 8, 16, 32, 64, 128}) {
    std::vector<double> busiest(kTurns);
    std::vector<double> whole(kTurns);
    double noticed = 0;
    for (int turn = 0; turn < kTurns; ++turn) {
      whole[turn] = seconds_for([&] { busiest[turn] = longest_of(ranks, start_and_step); });
      noticed = std::max(noticed, longest_of(ranks - 1, notice_death));
    }
    std::printf("%5d %18.1f %15.0f %27.0f\n", ranks, median(busiest) * 1e3, median(whole) * 1e3,
                noticed * 1e3);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
