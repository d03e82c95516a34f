// A short, seeded run of each fuzz target. `make fuzz` runs them under libFuzzer.
#include "tests/fuzz/targets.hpp"

#include <gtest/gtest.h>

#include <random>

namespace shardwise::test::fuzz {
namespace {

// Makes a few edits: with pieces of JSON, with pieces of the input itself, or with any byte.
std::string mutated(std::string bytes, std::mt19937& random) {
  const std::array<std::string, 12> tokens = {
      "0", "-", "9999999999999999999", "1e400", "[", "]", "{}", "\"", "\\u0000", "null", ",", "/"};
  for (int edits = 1 + static_cast<int>(random() % 3); edits > 0; --edits) {
    const size_t at = random() % bytes.size();
    const size_t from = random() % bytes.size();
    const std::array<std::string, 3> choices = {tokens[random() % tokens.size()],
                                                bytes.substr(from, 1 + random() % 9),
                                                std::string(1, static_cast<char>(random()))};
    const std::string& with = choices[random() % choices.size()];
    bytes.replace(at, random() % 4 != 0 ? with.size() : random() % 3, with);
  }
  return bytes;
}

TEST(Fuzzing, FindsNoInputThatAParserNeitherAcceptsNorRefuses) {
  constexpr int kTrials = 3000;
  std::mt19937 random(1);
  for (const Target& target : all_targets()) {
    SCOPED_TRACE(target.name);
    for (const std::string& sample : target.samples) ASSERT_TRUE(target.run(sample));
    int refused = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      const std::string& sample = target.samples[trial % target.samples.size()];
      refused += target.run(mutated(sample, random)) ? 0 : 1;
    }
    EXPECT_GT(refused, kTrials / 4);
  }
}

}  // namespace
}  // namespace shardwise::test::fuzz
