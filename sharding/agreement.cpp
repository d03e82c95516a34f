#include "sharding/agreement.hpp"

namespace shardwise {
namespace {

constexpr const char* kLabel = "sw_engine_create";

void check_followers(const Config& config, const Device& device) {
  for (const Param& param : config.params) {
    device.check({param.data, param.count(), param.dtype},
                 cat("write_back is set, but the data of ", param.title()));
  }
}

// Lines end in NUL, which no name contains.
std::string_view line_at(const std::string& text, size_t start) {
  return start < text.size() ? text.c_str() + start : "nothing more";
}

}  // namespace

Config agree_on_config(Communicator& comm, const std::function<Config()>& read) {
  Config config;
  std::string own;
  comm.all_or_none(kLabel, [&] {
    config = read();
    config.validate();
    if (config.write_back) check_followers(config, comm.device());
    for (const std::string& line : config.describe()) own += line + '\0';
  });

  const std::string first = comm.text_from(0, own, kLabel);
  comm.all_or_none(kLabel, [&] {
    if (own == first) return;
    size_t start = 0;
    while (line_at(own, start) == line_at(first, start)) start += line_at(own, start).size() + 1;
    fail(Status::kMismatch, "the engine differs from rank 0's: it has ", line_at(own, start),
         " where rank 0 has ", line_at(first, start),
         ". Every rank must pass the same parameters and options.");
  });
  return config;
}

}  // namespace shardwise
