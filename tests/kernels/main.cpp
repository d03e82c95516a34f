// Runs the host's tests once for each instruction set that this CPU has.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <iostream>

#include "kernels/host/loops.hpp"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    std::cout << "Host kernels use " << shardwise::host::instruction_set() << std::endl;
    if (RUN_ALL_TESTS() != 0) return 1;
    if (GTEST_FLAG_GET(filter) == "*/cuda") break;
  }
  return 0;
}
