// The collectives that have a count for each rank.
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

using Counts = std::vector<size_t>;
constexpr double kUntouched = -7;

// What rank `from` has for rank `to`. Some parts are empty, and the others have a few `unit`s.
Values part(int from, int to, size_t unit) {
  return random_values(from * 31 + to, (from * 2 + to) % 4 * unit, SW_I32, 50);
}

// A buffer of parts, which follow one another, or else lie in reverse with gaps between them.
struct Parted {
  Parted(const Rank& rank, bool is_spread, const std::function<Values(int)>& part_of)
      : counts(rank.size), offsets(is_spread ? rank.size : 0) {
    for (int step = 0; step < rank.size; ++step) {
      const int peer = is_spread ? rank.size - 1 - step : step;
      if (is_spread) values.push_back(kUntouched);
      if (is_spread) offsets[peer] = values.size();
      counts[peer] = part_of(peer).size();
      values = join({values, part_of(peer)});
    }
  }

  const size_t* offsets_or_null() const { return offsets.empty() ? nullptr : offsets.data(); }
  Array filled(const Rank& rank) const { return {rank.device, SW_F32, values}; }
  Array blank(const Rank& rank) const {
    return {rank.device, SW_F32, Values(values.size(), kUntouched)};
  }

  Counts counts;
  Counts offsets;
  Values values;
};

void try_each_call(const Rank& rank, sw_comm* comm, size_t unit, bool is_spread) {
  const TestStream stream(rank.device, is_spread);
  const int root = rank.size - 1;
  const Parted outgoing(rank, is_spread, [&](int to) { return part(rank.rank, to, unit); });
  const Parted incoming(rank, is_spread, [&](int from) { return part(from, rank.rank, unit); });
  const Parted at_root(rank, is_spread, [&](int from) { return part(from, root, unit); });
  const Array own(rank.device, SW_F32, part(rank.rank, root, unit));
  const Array send = outgoing.filled(rank);

  const Array exchanged = incoming.blank(rank);
  rank.pause();
  sw::check(sw_all_to_all_v(send.data(), outgoing.counts.data(), outgoing.offsets_or_null(),
                            exchanged.data(), incoming.counts.data(), incoming.offsets_or_null(),
                            SW_F32, comm, stream));
  EXPECT_TRUE(same(exchanged.read(stream), incoming.values));

  const Array everywhere = at_root.blank(rank);
  sw::check(sw_all_gather_v(own.data(), everywhere.data(), at_root.counts.data(),
                            at_root.offsets_or_null(), SW_F32, comm, stream));
  EXPECT_TRUE(same(everywhere.read(stream), at_root.values));

  const Array sum(rank.device, SW_F32, Values(own.count()));
  sw::check(sw_reduce_scatter_v(everywhere.data(), at_root.counts.data(), at_root.offsets_or_null(),
                                sum.data(), SW_F32, SW_OP_SUM, comm, stream));
  Values multiple = part(rank.rank, root, unit);
  for (double& value : multiple) value *= rank.size;
  EXPECT_TRUE(same(sum.read(stream), multiple));

  const bool is_root = rank.rank == root;
  const Array gathered = at_root.blank(rank);
  const size_t* counts = is_root ? at_root.counts.data() : nullptr;
  sw::check(sw_gather_v(own.data(), own.count(), is_root ? gathered.data() : nullptr, counts,
                        at_root.offsets_or_null(), SW_F32, root, comm, stream));
  sw::check(sw_scatter_v(is_root ? gathered.data() : nullptr, counts, at_root.offsets_or_null(),
                         sum.data(), sum.count(), SW_F32, root, comm, stream));
  EXPECT_TRUE(same(sum.read(stream), part(rank.rank, root, unit)));
  if (is_root) {
    EXPECT_TRUE(same(gathered.read(stream), at_root.values));
  }
}

using UnevenCollectives = OnEachDevice;
RUN_ON_EACH_DEVICE(UnevenCollectives);

TEST_P(UnevenCollectives, TakeEmptyPartsAndAnyOffsets) {
  for (const int size : {1, 2, 4}) {
    run_connected({device(), size, size / 2}, [](const Rank& rank, sw_comm* comm) {
      try_each_call(rank, comm, 3, true);
      try_each_call(rank, comm, on_host() ? 30'001 : 1'501, false);
    });
  }
}

TEST(Hierarchy, TakesUnevenCollectives) {
  run_connected({.size = 5, .machines = {0, 1, 1, 2, 0}},
                [](const Rank& rank, sw_comm* comm) { try_each_call(rank, comm, 30'001, true); });
}

TEST_P(UnevenCollectives, WorkInPlaceAndRefuseOtherOverlaps) {
  run_connected({device(), 2}, [](const Rank& rank, sw_comm* comm) {
    const TestStream stream(rank.device);
    const Counts counts = {1, 2};
    const Array all(rank.device, SW_I32, rank.values({{1, 0, 0}, {0, 2, 3}}));
    void* own = all.data(rank.rank);
    EXPECT_TRUE(fails(sw_all_gather_v(all.data(1 - rank.rank), all.data(), counts.data(), nullptr,
                                      SW_I32, comm, stream),
                      SW_ERROR_ARGUMENT, {"overlap in all_gather_v"}));
    EXPECT_TRUE(fails(sw_all_to_all_v(all.data(), counts.data(), nullptr, all.data(), counts.data(),
                                      nullptr, SW_I32, comm, stream),
                      SW_ERROR_ARGUMENT, {"overlap in all_to_all_v"}));

    sw::check(sw_all_gather_v(own, all.data(), counts.data(), nullptr, SW_I32, comm, stream));
    sw::check(sw_reduce_scatter_v(all.data(), counts.data(), nullptr, own, SW_I32, SW_OP_PROD, comm,
                                  stream));
    sw::check(sw_gather_v(own, counts[rank.rank], all.data(), counts.data(), nullptr, SW_I32, 0,
                          comm, stream));
    EXPECT_TRUE(same(all.read(stream), {1, 4, 9}));
  });
}

TEST_P(UnevenCollectives, NameBothSidesOfAWrongCountOrCall) {
  using Attempt = std::function<sw_status(const Rank&, void*, void*, sw_comm*)>;
  const Counts even = {1, 1};
  const Counts skewed = {1, 2};
  const auto all_to_all = [&](const Counts& expected, void* send, void* recv, sw_comm* comm) {
    return sw_all_to_all_v(send, even.data(), nullptr, recv, expected.data(), nullptr, SW_F32, comm,
                           nullptr);
  };
  const std::vector<std::pair<Attempt, std::vector<std::string>>> cases = {
      {[&](const Rank& rank, void* send, void* recv, sw_comm* comm) {
         return all_to_all(rank.pick({skewed, even}), send, recv, comm);
       },
       {"rank 1 sent 1 x f32 in all_to_all_v", "rank 0 expected 2 x f32"}},
      {[&](const Rank& rank, void* send, void* recv, sw_comm* comm) {
         const Counts counts = rank.pick({skewed, even});
         return sw_all_gather_v(send, recv, counts.data(), nullptr, SW_F32, comm, nullptr);
       },
       {"rank 0 called all_gather_v(2 x f32 from rank 1)", "rank 1 called all_gather_v(1 x f32"}},
      {[&](const Rank& rank, void* send, void* recv, sw_comm* comm) {
         return rank.rank == 0 ? all_to_all(even, send, recv, comm) : sw_barrier(comm, nullptr);
       },
       {"rank 0 called all_to_all_v", "rank 1 called barrier"}}};
  for (const auto& each : cases) {
    run_ranks({device(), 2}, [&](const Rank& rank) {
      setenv("GPUSIM_MISMATCH_HANGS", "1", 1);  // The simulator would end the process instead.
      const sw::Comm owner = rank.connect();
      sw_comm* comm = owner.get();
      const Array send(rank.device, SW_F32, {1, 2, 3});
      const Array recv(rank.device, SW_F32, {0, 0, 0});
      sw_status status = each.first(rank, send.data(), recv.data(), comm);
      if (status == SW_OK) status = sw_comm_wait(comm);
      EXPECT_TRUE(fails(status, SW_ERROR_MISMATCH, each.second));
    });
  }
}

}  // namespace
}  // namespace shardwise::test
