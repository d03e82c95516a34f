// The simulator's report of what a process has asked of its GPU.
#pragma once

#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/gpu/support.hpp"

namespace shardwise::test {

using Lines = std::vector<nlohmann::json>;

// It must be made before CUDA is used.
class Report {
 public:
  Report()
      : file_(memfd_create("report", 0)),
        path_("/proc/self/fd/" + std::to_string(file_.get())),
        lines_(path_) {
    setenv("GPUSIM_REPORT", path_.c_str(), 1);
  }

  // Since the last call.
  Lines news() {
    Lines lines;
    for (std::string line; std::getline(lines_, line);) {
      lines.push_back(nlohmann::json::parse(line));
    }
    lines_.clear();
    return lines;
  }

 private:
  Descriptor file_;
  std::string path_;
  std::ifstream lines_;
};

// Those of the kernels whose names contain `kernel`.
inline Lines launches_of(Lines lines, const std::string& kernel) {
  std::erase_if(lines, [&](const nlohmann::json& line) {
    return line.value("kernel", "").find(kernel) == std::string::npos;
  });
  return lines;
}

inline size_t count_of(const Lines& lines, const char* type) {
  return std::count_if(lines.begin(), lines.end(),
                       [&](const auto& line) { return line["type"] == type; });
}

}  // namespace shardwise::test
