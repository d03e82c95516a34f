#include "sharding/agreement.hpp"

#include "comm/machines.hpp"

namespace shardwise {
namespace {

constexpr const char* kLabel = "sw_engine_create";

// Checks the caller's tensors that the engine goes on using: buffers, and those that it writes
// back.
void check_kept_data(const Config& config, const Device& device) {
  for (const Param& param : config.params) {
    const bool is_buffer = param.role == Role::kBuffer;
    if (param.tie || (!is_buffer && !config.write_back)) continue;
    device.check({param.data, param.count(), param.dtype()},
                 is_buffer ? cat(param.title(), " is a buffer, but its data")
                           : cat("write_back is set, but the data of ", param.title()));
  }
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\0'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

std::string shown(std::string_view line) {
  return std::string(line.empty() ? "nothing more" : line.substr(0, 4 * kMaxNameBytes));
}

}  // namespace

std::optional<std::pair<std::string, std::string>> first_difference(std::string_view a,
                                                                    std::string_view b) {
  while (true) {
    const std::string_view of_a = take_line(a);
    const std::string_view of_b = take_line(b);
    if (of_a != of_b) return std::pair(shown(of_a), shown(of_b));
    if (of_a.empty()) return std::nullopt;
  }
}

Config agree_on_config(Communicator& comm, const std::function<Config()>& read) {
  Config config;
  std::string own;
  comm.all_or_none(kLabel, [&] {
    config = read();
    config.complete(comm.size());
    check_kept_data(config, comm.device());
    for (const std::string& line : config.describe()) own += line + '\0';
  });

  const std::string first = comm.text_from(0, own, kLabel);
  comm.all_or_none(kLabel, [&] {
    if (const auto lines = first_difference(own, first)) {
      fail(Status::kMismatch, "the engine differs from rank 0's: it has ", lines->first,
           " where rank 0 has ", lines->second,
           ". Every rank must pass the same parameters and options.");
    }
  });
  const Machines* machines = comm.membership().machines;
  config.place(comm.size(), comm.rank(),
               [&](int rank) { return machines != nullptr ? machines->of(rank) : 0; });
  return config;
}

}  // namespace shardwise
