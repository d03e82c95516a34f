// A short, seeded run of the fuzz targets. `make fuzz` runs them under libFuzzer.
#include <random>

#include "tests/checkpoint/fuzz_targets.hpp"
#include "tests/checkpoint/support.hpp"

namespace shardwise::test {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  const std::array<std::string, 12> tokens = {
      "0", "-", "9999999999999999999", "1e400", "[", "]", "{}", "\"", "\\u0000", "null", ",", "/"};
  for (int edits = 1 + static_cast<int>(random() % 3); edits > 0; --edits) {
    const size_t at = random() % bytes.size();
    std::string with = random() % 2 == 0 ? tokens[random() % tokens.size()]
                                         : bytes.substr(random() % bytes.size(), 1 + random() % 9);
    bytes.replace(at, random() % 2 == 0 ? with.size() : random() % 3, with);
  }
  return bytes;
}

TEST(Fuzzing, FindsNoInputThatAReaderNeitherAcceptsNorRefuses) {
  const Scratch scratch;
  save_one_step(scratch, 1, {1, 2, 3});
  const std::vector<fs::path> files = files_in(scratch);
  const std::vector<std::pair<bool (*)(std::string_view), std::string>> targets = {
      {fuzz_safetensors, contents(files[0])},
      {fuzz_manifest, contents(files[1])},
      {fuzz_index,
       R"({"metadata":{"total_size":8},"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})"}};
  std::mt19937 random(1);
  for (const auto& [target, sample] : targets) {
    ASSERT_TRUE(target(sample));
    int refused = 0;
    for (int trial = 0; trial < 10'000; ++trial) refused += target(mutated(sample, random)) ? 0 : 1;
    EXPECT_GT(refused, 5000);
  }
}

}  // namespace
}  // namespace shardwise::test
