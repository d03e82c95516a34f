// Sweeps all-reduce, reduce-scatter and all-gather over sizes, taking turns with MPI, and prints
// nccl-tests' columns with MPI's time beside them. A wrong result ends it.
//
//     mpirun -np 2 collective_bench_FAMILY [ordinary|shared] [MAX_BYTES]
//
// `shared` gives Shardwise sw_comm_alloc buffers. MPI always has ordinary ones.
#include "trial.hpp"

namespace shardwise::bench {
namespace {

constexpr int kTurns = 11;

void sweep(sw_comm* comm, Kind kind, const std::string& memory, Buffers ours, Buffers theirs,
           size_t max_bytes) {
  const int size = sw_comm_size(comm);
  const double bus_factor = (kind == Kind::kAllReduce ? 2.0 : 1.0) * (size - 1) / size;
  const char* columns = "    time(us) algbw(GB/s) busbw(GB/s)   mpi(us) speedup";
  std::printf("#\n# %-55s%-54s%s\n#   size(B)      count   type  redop  root%s%s\n", name_of(kind),
              "out-of-place", "in-place", columns, columns);
  for (size_t bytes = 8; bytes <= max_bytes; bytes *= 2) {
    for (const bool in_place : {false, true}) {
      const Trial trial(comm, kind, bytes / sizeof(float), SW_F32, in_place);
      if (trial.count() == 0) continue;
      if (!in_place) {
        std::printf("%11zu %10zu  float %6s    -1", trial.bytes(), trial.count(),
                    kind == Kind::kAllGather ? "none" : "sum");
      }
      // A turn takes a few milliseconds.
      const size_t calls = std::clamp<size_t>((size_t{16} << 20) / bytes, 1, 4000 / size / size);
      const auto times = trial.race({trial.ours(ours), trial.theirs(theirs)}, kTurns, calls);
      const double own = median(times[0]);
      const double peer = median(times[1]);
      const double algbw = static_cast<double>(trial.bytes()) / own / 1e9;
      std::printf("%12.2f %11.2f %11.2f %9.2f %7.2f%s", own * 1e6, algbw, algbw * bus_factor,
                  peer * 1e6, peer / own, in_place ? "\n" : "");
      record("collectives",
             {{"ranks", size},
              {"memory", memory},
              {"collective", name_of(kind)},
              {"bytes", trial.bytes()},
              {"in_place", in_place}},
             {{"Shardwise", times[0]}, {mpi_name(), times[1]}});
    }
  }
}

void run(sw_comm* comm, const std::string& memory, size_t max_bytes) {
  if ((memory != "ordinary" && memory != "shared") || max_bytes < 4096 || max_bytes > 1U << 30) {
    throw std::invalid_argument("usage: [ordinary|shared] [MAX_BYTES, from 4096 to 2^30]");
  }
  const auto ordinary = allocate(2 * max_bytes);
  void* ours = ordinary.get();
  if (memory == "shared") sw::check(sw_comm_alloc(comm, 2 * max_bytes, &ours));
  const auto halves = [&](void* data) {
    return Buffers{static_cast<char*>(data), static_cast<char*>(data) + max_bytes};
  };
  std::printf("# %d ranks, %s buffers, beside %s\n", sw_comm_size(comm), memory.c_str(),
              mpi_name().c_str());
  for (const Kind kind : kKinds) {
    sweep(comm, kind, memory, halves(ours), halves(ordinary.get()), max_bytes);
  }
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) {
  return shardwise::bench::mpi_main(argc, argv, MPI_THREAD_SINGLE, [&](sw_comm* comm) {
    shardwise::bench::run(comm, argc > 1 ? argv[1] : "ordinary",
                          argc > 2 ? std::strtoull(argv[2], nullptr, 10) : size_t{128} << 20);
  });
}
