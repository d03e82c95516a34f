// The collectives between machines beside MPI's, in time and in bytes on the link.
//
//     mpirun --host A:2,B:2 machines_bench INTERFACE LINK
//
// LINK is "unlimited", or the rate to which the link is shaped. Only large sizes are then run.
#include "trial.hpp"

namespace shardwise::bench {
namespace {

constexpr size_t kLargest = size_t{64} << 20;

// Sent and received by this machine, with all headers.
double bytes_on(const std::string& interface) {
  MPI_Barrier(MPI_COMM_WORLD);
  std::ifstream table("/proc/self/net/dev");
  for (std::string word; table >> word;) {
    if (word != interface + ":") continue;
    std::array<double, 9> columns{};
    for (double& column : columns) table >> column;
    return columns.front() + columns.back();
  }
  throw std::runtime_error("there is no interface " + interface);
}

double bytes_of(const Trial::Call& call, const std::string& interface) {
  const double before = bytes_on(interface);
  MPI_Barrier(MPI_COMM_WORLD);
  call();
  return bytes_on(interface) - before;
}

struct Sweep {
  sw_comm* comm;
  std::string interface;
  std::string link;
  Buffers buffers;

  void run(Kind kind, sw_dtype dtype, size_t bytes, int turns) const {
    const Trial trial(comm, kind, bytes / width_of(dtype), dtype, false);
    if (trial.count() == 0) return;
    const std::array rivals = {trial.ours(buffers), trial.theirs(buffers)};
    const std::array on_link = {bytes_of(rivals[0], interface), bytes_of(rivals[1], interface)};
    const auto times = trial.race(rivals, turns, std::clamp<size_t>((4 << 20) / bytes, 1, 100));
    std::printf("%16s%6s%10zu%12.1f%12.1f%8.2fx%12.2f%12.2f\n", name_of(kind), name_of(dtype),
                bytes, median(times[0]) * 1e6, median(times[1]) * 1e6,
                median(times[1]) / median(times[0]), on_link[0] / 0x1p20, on_link[1] / 0x1p20);
    record("machines",
           {{"link", link},
            {"ranks", sw_comm_size(comm)},
            {"collective", name_of(kind)},
            {"dtype", name_of(dtype)},
            {"bytes", bytes},
            {"link_bytes", on_link}},
           {{"Shardwise", times[0]}, {"Open MPI", times[1]}});
  }
};

void run(sw_comm* comm, const std::string& interface, const std::string& link) {
  const auto memory = allocate(2 * kLargest);
  const Sweep sweep{comm, interface, link, {memory.get(), memory.get() + kLargest}};
  std::printf("# %d ranks, %s link\n%16s%6s%10s%12s%12s%9s%12s%12s\n", sw_comm_size(comm),
              link.c_str(), "collective", "type", "bytes", "us", "MPI's", "", "link MiB", "MPI's");
  for (const Kind kind : kKinds) {
    if (link == "unlimited") {
      sweep.run(kind, SW_F32, 8, 9);
      for (size_t bytes = 16; bytes <= kLargest; bytes *= 4) sweep.run(kind, SW_F32, bytes, 9);
      continue;
    }
    for (const size_t bytes : {4 << 20, 16 << 20}) sweep.run(kind, SW_F32, bytes, 3);
    sweep.run(kind, SW_BF16, 8 << 20, 3);
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) {
  return shardwise::bench::mpi_main(argc, argv, MPI_THREAD_SERIALIZED, [&](sw_comm* comm) {
    if (argc != 3) throw std::invalid_argument("usage: INTERFACE LINK");
    shardwise::bench::run(comm, argv[1], argv[2]);
  });
}
