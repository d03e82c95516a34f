// What a benchmark leaves for report.py.
#pragma once

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

namespace shardwise::bench {

using Json = nlohmann::ordered_json;

// Adds a line to the file that BENCH_RECORDS names, if it is set. `seconds` has every turn of every
// rival, and ours first.
inline void record(const char* bench, Json facts, Json seconds) {
  const char* path = std::getenv("BENCH_RECORDS");
  if (path == nullptr) return;
  facts["bench"] = bench;
  facts["seconds"] = std::move(seconds);
  if (!(std::ofstream(path, std::ios::app) << facts.dump() << std::endl)) {
    throw std::runtime_error(std::string("cannot write to ") + path);
  }
}

}  // namespace shardwise::bench
