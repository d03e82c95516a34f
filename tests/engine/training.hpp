// A scenario, done by the engine.
#pragma once

#include "tests/engine/scenario.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {

History train(const Scenario& scenario, const Rank& rank, sw_comm* comm);

// To 1e-5. With 16-bit types, to 1e-4: the two may round a near tie apart.
void expect_close(const Scenario& scenario, const History& actual, const History& expected);

}  // namespace shardwise::test
