// What libFuzzer calls. The program runs the target that FUZZ_TARGET names, and first writes that
// target's samples to the folder FUZZ_CORPUS. Without a target it lists their names.
#include <fstream>

#include "tests/fuzz/targets.hpp"

namespace {

bool (*run_target)(std::string_view bytes) = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* name = std::getenv("FUZZ_TARGET");
  const char* corpus = std::getenv("FUZZ_CORPUS");
  for (const auto& target : shardwise::test::fuzz::all_targets()) {
    if (name == nullptr) std::puts(target.name);
    if (name == nullptr || std::string_view(name) != target.name) continue;
    run_target = target.run;
    for (size_t i = 0; corpus != nullptr && i < target.samples.size(); ++i) {
      std::ofstream(shardwise::cat(corpus, "/sample-", i), std::ios::binary) << target.samples[i];
    }
  }
  if (name == nullptr) std::exit(0);
  shardwise::test::fuzz::insist(run_target != nullptr, "FUZZ_TARGET names a target");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  run_target({data, size});
  return 0;
}
