// One collective at one size, in Shardwise and in MPI.
#pragma once

#include <mpi.h>

#include <array>
#include <cstdio>
#include <functional>

#include "elements.hpp"
#include "record.hpp"
#include "support.hpp"

namespace shardwise::bench {

enum class Kind { kAllReduce, kReduceScatter, kAllGather };
constexpr std::array kKinds = {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather};

inline const char* name_of(Kind kind) {
  return std::array{"all_reduce", "reduce_scatter", "all_gather"}[static_cast<int>(kind)];
}

struct Buffers {
  char* send;
  char* recv;
};

class Trial {
 public:
  using Call = std::function<void()>;

  // `total` counts the elements of the larger buffer, which are fp32 or bf16.
  Trial(sw_comm* comm, Kind kind, size_t total, sw_dtype dtype, bool in_place)
      : comm_(comm),
        rank_(sw_comm_rank(comm)),
        size_(sw_comm_size(comm)),
        kind_(kind),
        count_(kind == Kind::kAllReduce ? total : total / size_),
        dtype_(dtype),
        in_place_(in_place) {}

  size_t count() const { return count_; }
  size_t bytes() const { return width_of(dtype_) * std::max(send_count(), recv_count()); }

  // These two check the call once, and return it.
  Call ours(Buffers buffers) const {
    const Buffers b = arrange(buffers, rank_);
    return checked(b, [=, this] { sw::check(shardwise(b)); });
  }
  Call theirs(Buffers buffers) const {
    // In place, MPI leaves the result of a reduce-scatter at the start.
    const Buffers b = arrange(buffers, kind_ == Kind::kReduceScatter ? 0 : rank_);
    return checked(b, [=, this] { mpi(b); });
  }

  // For each of the two, the seconds of one call in each turn. They take turns at going first.
  std::array<std::vector<double>, 2> race(const std::array<Call, 2>& rivals, int turns,
                                          size_t calls) const {
    std::array<std::vector<double>, 2> times;
    for (int i = 0; i < 2 * turns; ++i) {
      const int rival = (i + i / 2) % 2;
      times[rival].push_back(time(rivals[rival], calls));
    }
    return times;
  }

 private:
  size_t send_count() const { return kind_ == Kind::kReduceScatter ? count_ * size_ : count_; }
  size_t recv_count() const { return kind_ == Kind::kAllGather ? count_ * size_ : count_; }

  Buffers arrange(Buffers buffers, int slice) const {
    if (!in_place_) return buffers;
    const size_t offset = slice * count_ * width_of(dtype_);
    return {buffers.recv + (kind_ == Kind::kAllGather ? offset : 0),
            buffers.recv + (kind_ == Kind::kReduceScatter ? offset : 0)};
  }

  sw_status shardwise(Buffers b) const {
    if (kind_ == Kind::kAllGather) {
      return sw_all_gather(b.send, b.recv, count_, dtype_, comm_, nullptr);
    }
    const auto call = kind_ == Kind::kAllReduce ? sw_all_reduce : sw_reduce_scatter;
    return call(b.send, b.recv, count_, dtype_, SW_OP_SUM, comm_, nullptr);
  }

  // MPI has no bf16.
  static MPI_Op bf16_sum() {
    static const MPI_Op op = [] {
      const auto add = [](void* from, void* into, int* count, MPI_Datatype* /*type*/) {
        const Elements a{static_cast<char*>(from), SW_BF16};
        const Elements b{static_cast<char*>(into), SW_BF16};
        for (int i = 0, end = *count; i < end; ++i) b.set(i, a[i] + b[i]);
      };
      MPI_Op made = MPI_OP_NULL;
      MPI_Op_create(add, 1, &made);
      return made;
    }();
    return op;
  }

  int mpi(Buffers b) const {
    const void* send = in_place_ ? MPI_IN_PLACE : b.send;
    const auto n = static_cast<int>(count_);
    const MPI_Datatype type = dtype_ == SW_F32 ? MPI_FLOAT : MPI_UINT16_T;
    if (kind_ == Kind::kAllGather) {
      return MPI_Allgather(send, n, type, b.recv, n, type, MPI_COMM_WORLD);
    }
    const auto call = kind_ == Kind::kAllReduce ? MPI_Allreduce : MPI_Reduce_scatter_block;
    return call(send, b.recv, n, type, dtype_ == SW_F32 ? MPI_SUM : bf16_sum(), MPI_COMM_WORLD);
  }

  // Whole numbers without a pattern, whose sums are exact.
  float value_at(int rank, size_t index) const {
    const size_t noise = (index * 2654435761U + rank * 40503U) >> 7;
    return static_cast<float>(dtype_ == SW_F32 ? noise % 1024 : noise % (256 / size_));
  }

  Call checked(Buffers b, Call call) const {
    const Elements send{b.send, dtype_};
    const Elements recv{b.recv, dtype_};
    std::memset(b.recv, 0xFF, recv_count() * width_of(dtype_));
    for (size_t i = 0; i < send_count(); ++i) send.set(i, value_at(rank_, i));
    call();
    const size_t first = kind_ == Kind::kReduceScatter ? rank_ * count_ : 0;
    for (size_t i = 0; i < recv_count(); ++i) {
      float expected = 0;
      if (kind_ == Kind::kAllGather) {
        expected = value_at(static_cast<int>(i / count_), i % count_);
      } else {
        for (int rank = 0; rank < size_; ++rank) expected += value_at(rank, first + i);
      }
      expect_near(recv[i], expected, 0, name_of(kind_));
    }
    return call;
  }

  // Seconds for one call on the slowest rank.
  static double time(const Call& call, size_t calls) {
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
  sw_dtype dtype_;
  bool in_place_;
};

// The MPI that is loaded, which may be a later one than this was compiled against.
inline std::string mpi_name() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  std::string name(text.data(), std::strcspn(text.data(), ",\n"));
  std::ranges::replace(name, '\t', ' ');
  return name + (std::getenv("OMPI_MCA_coll_ucc_enable") != nullptr ? " with UCC" : "");
}

// Runs `body` on a communicator of MPI's ranks, of which only the first prints and records.
inline int mpi_main(int argc, char** argv, int threads, const std::function<void(sw_comm*)>& body) {
  MPI_Init_thread(&argc, &argv, threads, &threads);
  try {
    sw_comm_options options = SW_COMM_OPTIONS_INIT;
    const int world = MPI_Comm_c2f(MPI_COMM_WORLD);
    options.mpi_comm = &world;
    const sw::Comm comm = sw::make_comm(&options);
    if (sw_comm_rank(comm.get()) != 0) {
      unsetenv("BENCH_RECORDS");
      if (std::freopen("/dev/null", "w", stdout) == nullptr) throw std::runtime_error("no stdout");
    }
    body(comm.get());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}

}  // namespace shardwise::bench
