#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cmath>
#include <tuple>

#include "api/handles.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

enum Call {
  kAllReduce,
  kReduceScatter,
  kReduce,
  kAllGather,
  kBroadcast,
  kGather,
  kScatter,
  kAllToAll
};
constexpr std::array kCalls = {kAllReduce, kReduceScatter, kReduce,  kAllGather,
                               kBroadcast, kGather,        kScatter, kAllToAll};
constexpr std::array kOps = {SW_OP_SUM, SW_OP_AVG, SW_OP_PROD, SW_OP_MIN, SW_OP_MAX};

// Which of the ranks' buffers are from sw_comm_alloc.
enum Sharing { kOrdinary, kShared, kSharedOnRank0 };

struct Case {
  Call call;
  size_t count;
  sw_dtype dtype = SW_F32;
  sw_op op = SW_OP_SUM;
  bool in_place = false;
  Sharing sharing = kOrdinary;
  int root = 0;
  size_t shift = 0;
};

// Each rank's values. They are exact in every type, as are their sums and products in fp32. The
// last draw is kept, since trials in a row often have the same.
const std::vector<Values>& small_integers(int ranks, size_t count, int slices) {
  thread_local std::tuple<int, size_t, int> drawn_for;
  thread_local std::vector<Values> drawn;
  if (drawn_for == std::tuple(ranks, count, slices)) return drawn;
  drawn_for = {ranks, count, slices};
  drawn.resize(ranks);
  for (int r = 0; r < ranks; ++r)
    drawn[r] = random_values(r * 7919 + count, count * slices, SW_I32, 9);
  return drawn;
}

// Element by element. An average is still a sum here.
Values combined(sw_op op, Values total, const Values& more) {
  if (op == SW_OP_SUM || op == SW_OP_AVG) return std::move(total) + more;
  for (size_t i = 0; i < total.size(); ++i) {
    const double x = total[i];
    const double y = more[i];
    const auto a = static_cast<int64_t>(x);
    const auto b = static_cast<int64_t>(y);
    total[i] = op <= SW_OP_MAX
                   ? std::array{x * y, std::min(x, y), std::max(x, y)}[op - SW_OP_PROD]
                   : static_cast<double>(std::array{a & b, a | b, a ^ b}[op - SW_OP_AND]);
  }
  return total;
}

class Trial {
 public:
  Trial(const Rank& rank, sw_comm* comm, const Case& c) : rank_(rank), comm_(comm), c_(c) {
    const bool sliced = c.call == kReduceScatter || c.call == kScatter || c.call == kAllToAll;
    for (Values values : small_integers(rank.size, c.count, sliced ? rank.size : 1)) {
      const bool is_positive = c.dtype == SW_U32 || c.dtype == SW_U64;  // Doubles cannot wrap.
      const double unit = is_float(c.dtype) ? 0.25 : 1;
      for (double& x : values) x = is_positive ? std::abs(x) : x * unit;
      inputs_.push_back(round_to(c.dtype, std::move(values)));
    }
  }

  void run(const TestStream& stream) const {
    SCOPED_TRACE(testing::Message()
                 << "call " << c_.call << ", " << c_.count << " of type " << c_.dtype << ", op "
                 << c_.op << ", in place " << c_.in_place << ", sharing " << c_.sharing);
    const Values& input = inputs_[rank_.rank];
    const Values expected = result();
    const size_t own = rank_.rank * c_.count;
    const size_t send_at = c_.in_place && input.size() < expected.size() ? own : 0;
    const size_t recv_at = c_.in_place && expected.size() < input.size() ? own : 0;
    Values initial(c_.in_place ? std::max(input.size(), expected.size()) : input.size(), 77);
    std::copy(input.begin(), input.end(), initial.data() + send_at);

    const size_t room =
        (c_.count * rank_.size * width_of(c_.dtype) / 256 + 1) * 256 + Array::kSlack;
    void* shared = nullptr;
    if (c_.sharing != kOrdinary) sw::check(sw_comm_alloc(comm_, 2 * room, &shared));
    const bool shares = c_.sharing == kShared || (c_.sharing == kSharedOnRank0 && rank_.rank == 0);
    const auto array = [&](const Values& values, size_t at) {
      return Array(rank_.device, c_.dtype, values, c_.shift,
                   shares ? static_cast<char*>(shared) + at : nullptr);
    };
    const Array send = array(initial, 0);
    const Array recv = c_.in_place ? send : array(Values(expected.size(), 77), room);

    const bool is_root = rank_.rank == c_.root;
    const bool sends = is_root || (c_.call != kBroadcast && c_.call != kScatter);
    const bool receives = is_root || (c_.call != kReduce && c_.call != kGather);
    rank_.pause();
    sw::check(issue(sends ? send.data(send_at) : nullptr, receives ? recv.data(recv_at) : nullptr,
                    stream));
    stream.sync();

    const Values after = recv.read();
    if (!c_.in_place) {
      EXPECT_TRUE(same(send.read(), input));
    }
    // The buffers are ours again, and a peer that still used them would get this.
    send.write(Values(initial.size(), 55));
    if (receives) {
      const double* first = after.data() + recv_at;
      EXPECT_TRUE(same({first, first + expected.size()}, expected));
    }
    sw::check(sw_comm_free(comm_, shared));
  }

 private:
  sw_status issue(const void* send, void* recv, sw_stream stream) const {
    const auto [call, count, dtype, op, in_place, sharing, root, shift] = c_;
    if (call == kAllReduce) return sw_all_reduce(send, recv, count, dtype, op, comm_, stream);
    if (call == kReduceScatter)
      return sw_reduce_scatter(send, recv, count, dtype, op, comm_, stream);
    if (call == kReduce) return sw_reduce(send, recv, count, dtype, op, root, comm_, stream);
    if (call == kAllGather) return sw_all_gather(send, recv, count, dtype, comm_, stream);
    if (call == kBroadcast) return sw_broadcast(send, recv, count, dtype, root, comm_, stream);
    if (call == kGather) return sw_gather(send, recv, count, dtype, root, comm_, stream);
    if (call == kScatter) return sw_scatter(send, recv, count, dtype, root, comm_, stream);
    return sw_all_to_all(send, recv, count, dtype, comm_, stream);
  }

  Values own_slice(const Values& whole) const {
    const double* first = whole.data() + rank_.rank * c_.count;
    return {first, first + c_.count};
  }

  Values reduction() const {
    Values total = inputs_[0];
    for (int r = 1; r < rank_.size; ++r) total = combined(c_.op, std::move(total), inputs_[r]);
    if (c_.op == SW_OP_AVG) {
      for (double& x : total) x /= rank_.size;
    }
    return round_to(c_.dtype, std::move(total));
  }

  Values result() const {
    if (c_.call == kAllReduce || c_.call == kReduce) return reduction();
    if (c_.call == kReduceScatter) return own_slice(reduction());
    if (c_.call == kBroadcast) return inputs_[c_.root];
    if (c_.call == kScatter) return own_slice(inputs_[c_.root]);
    if (c_.call != kAllToAll) return join(inputs_);
    std::vector<Values> slices;
    slices.reserve(inputs_.size());
    for (const Values& input : inputs_) slices.push_back(own_slice(input));
    return join(slices);
  }

  const Rank& rank_;
  sw_comm* comm_;
  Case c_;
  std::vector<Values> inputs_;
};

using Collectives = OnEachDevice;
RUN_ON_EACH_DEVICE(Collectives);

TEST_P(Collectives, TakeEveryTypeAndOperation) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device, false);
    for (const Call call : kCalls) {
      for (const sw_dtype dtype : kAllTypes) {
        for (const sw_op op : kOps) {
          if (call > kReduce && op != SW_OP_SUM) continue;
          Trial(rank, comm, {call, 531, dtype, op, false, kOrdinary, 1}).run(stream);
        }
      }
    }
  });
}

// Tries the types that kernels lack with every operation, and all integers with the bitwise ones.
void try_other_types_and_operations(const Rank& rank, sw_comm* comm, size_t count) {
  const TestStream stream(rank.device, false);
  size_t turn = 0;
  const auto run = [&](sw_dtype dtype, sw_op op) {
    Trial(rank, comm, {kCalls[++turn % 3], count, dtype, op, turn % 2 == 0, kOrdinary, 1})
        .run(stream);
  };
  for (const sw_dtype dtype : kOtherNumberTypes) {
    for (const sw_op op : kOps) run(dtype, op);
    Trial(rank, comm, {kCalls[3 + turn % 4], count, dtype}).run(stream);
  }
  for (const sw_dtype dtype : {SW_I64, SW_I32, SW_U8, SW_I8, SW_I16, SW_U16, SW_U32, SW_U64}) {
    for (const sw_op op : {SW_OP_AND, SW_OP_OR, SW_OP_XOR}) run(dtype, op);
    ++turn;
  }
}

TEST_P(Collectives, TakeOtherIntegersEightBitFloatsAndBitwiseOperations) {
  run_connected({device(), 3}, [](const Rank& rank, sw_comm* comm) {
    try_other_types_and_operations(rank, comm, 131);
  });
}

// The counts reach each path: nothing, one cache line, one mailbox, and several.
void try_every_path(const Rank& rank, sw_comm* comm, const std::vector<size_t>& counts) {
  const std::array streams = {TestStream(rank.device, false), TestStream(rank.device)};
  const bool reads_peers = rank.device == SW_DEVICE_HOST || comm->is_p2p();
  size_t turn = 0;
  for (const Call call : kCalls) {
    for (const size_t count : counts) {
      for (const Sharing sharing : {kOrdinary, kShared, kSharedOnRank0}) {
        if (sharing != kOrdinary && (!reads_peers || count < 1000)) continue;
        for (const bool in_place : {false, true}) {
          // NCCL itself sums fp32, and our kernel bf16.
          const sw_dtype dtype = ++turn % 3 == 0 ? SW_BF16 : SW_F32;
          Trial(rank, comm,
                {call, count, dtype, SW_OP_SUM, in_place, sharing,
                 static_cast<int>(turn % rank.size), turn % 5})
              .run(streams[turn / 2 % 2]);
          if (testing::Test::HasFailure()) return;
        }
      }
    }
  }
}

TEST_P(Collectives, WorkInAndOutOfPlaceAtEverySizeOnAnyMemory) {
  const size_t large = on_host() ? 140'001 : 4'099;
  // Under a sanitizer the reference for large messages on many ranks would take minutes.
  const char* asked = std::getenv("LARGE_RANKS");
  const int large_ranks = asked != nullptr ? std::stoi(asked) : 4;
  for (const int size : {1, 2, 3, 4}) {
    run_connected({device(), size}, [&](const Rank& rank, sw_comm* comm) {
      try_every_path(rank, comm, {0, 1, 3, 11, 2'501, size <= large_ranks ? large : 4'099});
    });
  }
}

TEST_P(Collectives, WorkWithEachRankHeldBack) {
  const size_t large = on_host() ? 70'001 : 301;
  for (const int size : {2, 3}) {
    run_staggered({device(), size}, [&](const Rank& rank, sw_comm* comm) {
      try_every_path(rank, comm, {2, large});
    });
  }
}

TEST_P(Collectives, WorkOnEightRanks) {
  run_connected({device(), 8, 5},
                [](const Rank& rank, sw_comm* comm) { try_every_path(rank, comm, {1'001}); });
}

TEST_P(Collectives, WorkOnMessagesLargerThanAnyStagingOrCache) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device, false);
    const size_t count = (1 << 20) + 3;
    Trial(rank, comm, {kAllToAll, count, SW_F64, SW_OP_SUM, true}).run(stream);
    Trial(rank, comm, {kReduceScatter, count, SW_F64, SW_OP_MAX}).run(stream);
    if (rank.device != SW_DEVICE_HOST) return;
    for (const Call call : {kAllReduce, kAllGather}) {
      for (const Sharing sharing : {kOrdinary, kShared}) {
        Trial(rank, comm, {call, count, SW_F32, SW_OP_SUM, false, sharing, 0, 1}).run(stream);
      }
    }
  });
}

TEST(Hierarchy, TakesRanksThatAreSpreadInAnyWay) {
  for (const std::vector<int>& machines :
       {std::vector{0, 0, 1, 1}, {0, 1, 2}, {0, 1, 1, 1, 0}, {2, 2, 2, 1, 0, 1, 2}}) {
    run_connected({.size = static_cast<int>(machines.size()), .held_back = 1, .machines = machines},
                  [](const Rank& rank, sw_comm* comm) {
                    try_every_path(rank, comm, {0, 3, 901});
                  });
  }
}

TEST(Hierarchy, TakesEveryTypeAndOperationInSeveralRounds) {
  run_connected({.size = 3, .machines = {0, 1, 1}}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device, false);
    for (const sw_dtype dtype : kAllTypes) {
      for (const sw_op op : kOps) Trial(rank, comm, {kAllReduce, 11'001, dtype, op}).run(stream);
    }
    try_other_types_and_operations(rank, comm, 23'001);
    for (const Call call : kCalls) {
      const bool is_whole = call == kAllReduce || call == kReduce || call == kBroadcast;
      Trial(rank, comm,
            {call, is_whole ? 600'001U : 200'001U, call % 2 == 0 ? SW_BF16 : SW_F32, SW_OP_SUM,
             true, kOrdinary, 2})
          .run(stream);
    }
  });
}

// As a container's profile may.
void forbid_reading_other_processes() {
  std::array<sock_filter, 4> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(SharedMemory, StagesWhatOneRankMayNotReadFromTheOthers) {
  for (const Call call : {kAllGather, kBroadcast, kScatter}) {
    run_connected({SW_DEVICE_HOST, 3}, [&](const Rank& rank, sw_comm* comm) {
      if (rank.rank == 1) forbid_reading_other_processes();
      for (const bool in_place : {true, false}) {
        Trial(rank, comm, {call, 70'001, SW_F32, SW_OP_SUM, in_place})
            .run(TestStream(rank.device, false));
      }
    });
  }
}

TEST(SharedMemory, ServesManyMoreRanksThanCores) {
  run_connected({SW_DEVICE_HOST, 17}, [](const Rank& rank, sw_comm* comm) {
    try_every_path(rank, comm, {1, 4'201});
  });
}

}  // namespace
}  // namespace shardwise::test
