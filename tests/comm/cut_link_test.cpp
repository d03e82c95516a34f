// Under tests/on-machines, where rank 1 takes its machine's link down.
#include <atomic>

#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

using CutLink = OnEachDevice;
RUN_ON_EACH_DEVICE(CutLink);

TEST_P(CutLink, NamesTheOtherSideOnBothSides) {
  ASSERT_EQ(test_machines(), 2);
  const auto stage = make_visible_to_ranks<std::atomic<int>>();
  const auto wait_for_all = [&](int round) {
    for (++*stage; *stage < 4 * round;) usleep(1000);
  };
  run_ranks({device(), 4, kNobody, kNobody, on_host() ? 3.0 : 8.0}, [&](const Rank& rank) {
    sw::Comm comm = rank.connect();
    wait_for_all(1);
    EXPECT_TRUE(rank.rank != 1 || std::system("ip link set eth0 down") == 0);
    wait_for_all(2);
    sw_status status = sw_barrier_named("cut", comm.get(), nullptr);
    if (status == SW_OK) status = sw_comm_wait(comm.get());
    EXPECT_TRUE(
        fails(status, SW_ERROR_TIMEOUT,
              {rank.rank % 2 == 0 ? "ranks 1, 3 did not arrive" : "ranks 0, 2 did not arrive",
               "barrier \"cut\"", "link to its machine is cut"}));
    comm.reset();
    wait_for_all(3);
    EXPECT_TRUE(rank.rank != 1 || std::system("ip link set eth0 up") == 0);
  });
}

}  // namespace
}  // namespace shardwise::test
