// Reads the tree of processes from /proc.
#include "launch/descendants.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <sstream>

#include "core/host/listing.hpp"
#include "core/host/parent.hpp"

namespace shardwise::launch {
namespace {

// `process` is a folder of /proc, here and below. One that has ended gives 0.
double processor_seconds_of(const std::string& process) {
  // The fields of `stat`, as proc(5) numbers them. The name before them may have any text.
  constexpr int kAfterName = 3;
  constexpr int kFirstTime = 14;
  constexpr int kLastTime = 17;
  std::string text;
  std::getline(std::ifstream(process + "/stat"), text, '\0');
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  double ticks = 0;
  std::string field;
  for (int number = kAfterName; number <= kLastTime && fields >> field; ++number) {
    if (number >= kFirstTime) ticks += std::stod(field);
  }
  return ticks / static_cast<double>(sysconf(_SC_CLK_TCK));
}

double bytes_read_by(const std::string& process) {
  std::string first_name;
  double bytes = 0;
  std::ifstream(process + "/io") >> first_name >> bytes;
  return bytes;
}

}  // namespace

std::vector<pid_t> find_children(bool with_descendants) {
  std::error_code ignored;
  // /proc may be that of another PID namespace, whose numbers mean other processes.
  if (std::filesystem::read_symlink("/proc/self", ignored) != std::to_string(getpid())) return {};
  std::vector<pid_t> found;
  std::multimap<pid_t, pid_t> by_parent;
  for (const std::string& name : names_in("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(name.c_str(), nullptr, 10));
    if (pid <= 0) continue;
    if (siginfo_t state{}; waitid(P_PID, pid, &state, WEXITED | WNOHANG | WNOWAIT) == 0) {
      found.push_back(pid);
    } else if (with_descendants) {
      by_parent.emplace(parent_of("/proc/" + name), pid);
    }
  }
  for (size_t i = 0; i < found.size(); ++i) {
    while (const auto child = by_parent.extract(found[i])) found.push_back(child.mapped());
  }
  return found;
}

std::optional<Usage> usage_of_descendants() {
  const std::vector<pid_t> processes = find_children(true);
  if (processes.empty()) return std::nullopt;
  Usage usage;
  for (const pid_t process : processes) {
    const std::string folder = "/proc/" + std::to_string(process);
    usage.processor_seconds += processor_seconds_of(folder);
    usage.bytes_read += bytes_read_by(folder);
  }
  return usage;
}

}  // namespace shardwise::launch
