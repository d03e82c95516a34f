// Sweeps all-reduce, reduce-scatter and all-gather over sizes, taking turns with MPI, and prints
// nccl-tests' columns with MPI's time beside them.
//
//     mpirun -np 2 collective_bench [ordinary|shared] [MAX_BYTES]
//
// `shared` gives Shardwise sw_comm_alloc buffers. MPI always has ordinary ones.
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>

#include "shardwise/shardwise.hpp"
#include "support.hpp"

namespace shardwise::bench {
namespace {

constexpr int kTurns = 7;

enum class Kind { kAllReduce, kReduceScatter, kAllGather };

struct Buffers {
  float* send;
  float* recv;
};

// Whole numbers without a pattern, whose sums are exact.
float value_at(int rank, size_t index) {
  return static_cast<float>((index * 2654435761U + rank * 40503U) >> 7 & 1023);
}

// One collective at one size. `total` counts the elements of the larger buffer.
class Trial {
 public:
  Trial(sw_comm* comm, Kind kind, size_t total, bool in_place)
      : comm_(comm),
        rank_(sw_comm_rank(comm)),
        size_(sw_comm_size(comm)),
        kind_(kind),
        count_(kind == Kind::kAllReduce ? total : total / size_),
        in_place_(in_place) {}

  size_t count() const { return count_; }
  size_t bytes() const { return sizeof(float) * std::max(send_count(), recv_count()); }

  struct Result {
    double ours;
    double theirs;
    long wrong;
  };

  Result run(Buffers ours, Buffers theirs) const {
    const Buffers a = arrange(ours, rank_);
    // In place, MPI leaves the result of a reduce-scatter at the start.
    const Buffers b = arrange(theirs, kind_ == Kind::kReduceScatter ? 0 : rank_);
    const std::function<void()> run_ours = [&] { sw::check(shardwise(a)); };
    const std::function<void()> run_theirs = [&] { mpi(b); };
    long wrong = count_wrong(a, run_ours) + count_wrong(b, run_theirs);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);

    std::vector<double> our_times;
    std::vector<double> their_times;
    for (int turn = 0; turn < kTurns; ++turn) {
      our_times.push_back(time(run_ours));
      their_times.push_back(time(run_theirs));
    }
    return {median(our_times), median(their_times), wrong};
  }

 private:
  size_t send_count() const { return kind_ == Kind::kReduceScatter ? count_ * size_ : count_; }
  size_t recv_count() const { return kind_ == Kind::kAllGather ? count_ * size_ : count_; }

  Buffers arrange(Buffers buffers, int slice) const {
    if (!in_place_) return buffers;
    return {buffers.recv + (kind_ == Kind::kAllGather ? slice * count_ : 0),
            buffers.recv + (kind_ == Kind::kReduceScatter ? slice * count_ : 0)};
  }

  sw_status shardwise(Buffers b) const {
    if (kind_ == Kind::kAllGather)
      return sw_all_gather(b.send, b.recv, count_, SW_F32, comm_, nullptr);
    const auto call = kind_ == Kind::kAllReduce ? sw_all_reduce : sw_reduce_scatter;
    return call(b.send, b.recv, count_, SW_F32, SW_OP_SUM, comm_, nullptr);
  }

  int mpi(Buffers b) const {
    const void* send = in_place_ ? MPI_IN_PLACE : b.send;
    const auto n = static_cast<int>(count_);
    if (kind_ == Kind::kAllGather) {
      return MPI_Allgather(send, n, MPI_FLOAT, b.recv, n, MPI_FLOAT, MPI_COMM_WORLD);
    }
    const auto call = kind_ == Kind::kAllReduce ? MPI_Allreduce : MPI_Reduce_scatter_block;
    return call(send, b.recv, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  long count_wrong(Buffers b, const std::function<void()>& call) const {
    std::fill_n(b.recv, recv_count(), -1.0F);
    for (size_t i = 0; i < send_count(); ++i) b.send[i] = value_at(rank_, i);
    call();
    long wrong = 0;
    const size_t first = kind_ == Kind::kReduceScatter ? rank_ * count_ : 0;
    for (size_t i = 0; i < recv_count(); ++i) {
      float expected =
          kind_ == Kind::kAllGather ? value_at(static_cast<int>(i / count_), i % count_) : 0;
      for (int r = 0; kind_ != Kind::kAllGather && r < size_; ++r)
        expected += value_at(r, first + i);
      wrong += b.recv[i] != expected ? 1 : 0;
    }
    return wrong;
  }

  // Seconds for one call on the slowest rank, averaged over a few milliseconds.
  double time(const std::function<void()>& call) const {
    const size_t calls = std::clamp<size_t>((size_t{16} << 20) / bytes(), 1, 2000 / size_);
    if (calls > 1) call();
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = seconds_for([&] {
      for (size_t i = 0; i < calls; ++i) call();
    });
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / static_cast<double>(calls);
  }

  sw_comm* comm_;
  int rank_;
  int size_;
  Kind kind_;
  size_t count_;
  bool in_place_;
};

class Speedups {
 public:
  void add(double speedup) { all_.push_back(speedup); }
  void print(const char* what) const {
    double logs = 0;
    for (const double speedup : all_) logs += std::log(speedup);
    std::printf("# %s: %.2fx MPI by geometric mean, %.2fx at worst\n", what,
                std::exp(logs / static_cast<double>(all_.size())),
                *std::min_element(all_.begin(), all_.end()));
  }

 private:
  std::vector<double> all_;
};

// Returns how many results were wrong.
long sweep(sw_comm* comm, Buffers ours, Buffers theirs, size_t max_bytes) {
  const int size = sw_comm_size(comm);
  Speedups overall;
  long wrong = 0;
  for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather}) {
    const char* name =
        std::array{"all_reduce", "reduce_scatter", "all_gather"}[static_cast<int>(kind)];
    const double bus_factor = (kind == Kind::kAllReduce ? 2.0 : 1.0) * (size - 1) / size;
    const char* columns = "    time(us) algbw(GB/s) busbw(GB/s) #wrong   mpi(us) speedup";
    std::printf("#\n# %-55s%-61s%s\n#   size(B)      count   type  redop  root%s%s\n", name,
                "out-of-place", "in-place", columns, columns);
    Speedups speedups;
    for (size_t bytes = 8; bytes <= max_bytes; bytes *= 2) {
      for (const bool in_place : {false, true}) {
        const Trial trial(comm, kind, bytes / sizeof(float), in_place);
        if (trial.count() == 0) continue;
        if (!in_place) {
          std::printf("%11zu %10zu  float %6s    -1", trial.bytes(), trial.count(),
                      kind == Kind::kAllGather ? "none" : "sum");
        }
        const Trial::Result r = trial.run(ours, theirs);
        const double algbw = static_cast<double>(trial.bytes()) / r.ours / 1e9;
        std::printf("%12.2f %11.2f %11.2f %6ld %9.2f %7.2f%s", r.ours * 1e6, algbw,
                    algbw * bus_factor, r.wrong, r.theirs * 1e6, r.theirs / r.ours,
                    in_place ? "\n" : "");
        speedups.add(r.theirs / r.ours);
        overall.add(r.theirs / r.ours);
        wrong += r.wrong;
      }
    }
    speedups.print(name);
  }
  overall.print("all three");
  return wrong;
}

long run(bool shared, size_t max_bytes) {
  sw_comm_options options = SW_COMM_OPTIONS_INIT;
  MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &options.size);
  int first_process = getpid();
  MPI_Bcast(&first_process, 1, MPI_INT, 0, MPI_COMM_WORLD);
  const std::string job = "bench " + std::to_string(first_process);
  options.job = job.c_str();
  const sw::Comm comm = sw::make_comm(&options);

  const auto memory = allocate(2 * max_bytes);
  void* ours = memory.get();
  if (shared) sw::check(sw_comm_alloc(comm.get(), 2 * max_bytes, &ours));
  const auto halves = [&](void* data) {
    return Buffers{static_cast<float*>(data),
                   static_cast<float*>(data) + max_bytes / sizeof(float)};
  };

  if (options.rank != 0 && std::freopen("/dev/null", "w", stdout) == nullptr) return 1;
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> peer{};
  int length = 0;
  MPI_Get_library_version(peer.data(), &length);
  const std::string_view version = peer.data();
  std::printf("# %d ranks, %s buffers, beside %s\n", options.size,
              shared ? "sw_comm_alloc" : "ordinary",
              std::string(version.substr(0, version.find_first_of(",\n"))).c_str());
  return sweep(comm.get(), halves(ours), halves(memory.get()), max_bytes);
}

}  // namespace
}  // namespace shardwise::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    const std::string memory = argc > 1 ? argv[1] : "ordinary";
    const size_t max_bytes = argc > 2 ? std::strtoull(argv[2], nullptr, 10) : size_t{128} << 20;
    if ((memory != "ordinary" && memory != "shared") || max_bytes < 4096 || max_bytes > 1U << 30) {
      throw std::invalid_argument("usage: [ordinary|shared] [MAX_BYTES, from 4096 to 2^30]");
    }
    if (shardwise::bench::run(memory == "shared", max_bytes) > 0) {
      throw std::runtime_error("some results were wrong");
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "collective_bench: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
