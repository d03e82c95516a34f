// The hierarchical collectives beside MPI's flat ones, in time and in bytes on the link.
//
//     mpirun --host A:2,B:2 machines_bench INTERFACE LABEL
#include "trial.hpp"

namespace shardwise::bench {
namespace {

constexpr int kTurns = 5;
constexpr size_t kLargest = size_t{1} << 22;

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

void run(sw_comm* comm, const std::string& interface, const std::string& link) {
  const auto memory = allocate(8 * kLargest);
  const Buffers buffers{memory.get(), memory.get() + 4 * kLargest};
  std::printf("# %s link\n%16s%6s%10s%12s%12s%12s%12s\n", link.c_str(), "collective", "type",
              "elements", "ms", "MPI's", "link MiB", "MPI's");
  for (const Kind kind : kKinds) {
    for (const sw_dtype dtype : {SW_F32, SW_BF16}) {
      for (const size_t count : {size_t{1} << 14, kLargest}) {
        const Trial trial(comm, kind, count, dtype, false);
        const std::array rivals = {trial.ours(buffers), trial.theirs(buffers)};
        const std::array bytes = {bytes_of(rivals[0], interface), bytes_of(rivals[1], interface)};
        const auto times = trial.race(rivals, kTurns, count == kLargest ? 1 : 16);
        std::printf("%16s%6s%10zu%12.2f%12.2f%12.2f%12.2f\n", name_of(kind), name_of(dtype), count,
                    median(times[0]) * 1e3, median(times[1]) * 1e3, bytes[0] / 0x1p20,
                    bytes[1] / 0x1p20);
        record("machines",
               {{"link", link},
                {"collective", name_of(kind)},
                {"dtype", name_of(dtype)},
                {"elements", count},
                {"link_bytes", bytes}},
               {{"Shardwise", times[0]}, {kMpi, times[1]}});
      }
    }
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) {
  return shardwise::bench::mpi_main(argc, argv, MPI_THREAD_SERIALIZED, [&](sw_comm* comm) {
    if (argc != 3) throw std::invalid_argument("usage: INTERFACE LABEL");
    shardwise::bench::run(comm, argv[1], argv[2]);
  });
}
