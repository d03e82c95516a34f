// Keeps a Report in a memfd: a byte for each flag, and then the text.
#include "launch/report.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "launch/spawn.hpp"

namespace shardwise::launch {
namespace {

// The offset of the text.
constexpr off_t kStart = 8;

bool set_in(const Descriptor& file, Report::Flag flag) {
  return pwrite(file.get(), "1", 1, flag) == 1;
}

}  // namespace

// F_SEAL_SHRINK tells a report from any other file that a stale path may lead to.
Report::Report() : file_(memfd_create("shardwise report", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (!file_ || fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) fail_system("make a report");
}

std::string Report::path() const { return cat("/proc/", getpid(), "/fd/", file_.get()); }

void Report::set(Flag flag) const {
  if (!set_in(file_, flag)) fail_system("pass on a result");
}

bool Report::has(Flag flag) const {
  char value = 0;
  return pread(file_.get(), &value, 1, flag) == 1 && value != 0;
}

void Report::write(std::string_view head, std::string_view rest) const {
  off_t offset = kStart;
  for (std::string_view part : {head, rest}) {
    while (!part.empty()) {
      const ssize_t bytes = pwrite(file_.get(), part.data(), part.size(), offset);
      if (bytes < 0) fail_system("pass on a result");
      part.remove_prefix(bytes);
      offset += bytes;
    }
  }
  set(kIsWritten);
}

std::string Report::read() const {
  if (!has(kIsWritten)) return {};
  std::string bytes(std::max(lseek(file_.get(), 0, SEEK_END), kStart) - kStart, '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t more = pread(file_.get(), &bytes[done], bytes.size() - done, kStart + done);
    if (more <= 0) fail_system("read a result");
    done += more;
  }
  return bytes;
}

void report_lost_peer() noexcept {
  const char* path = std::getenv(kReportVariable);
  if (path == nullptr || !std::string_view(path).starts_with("/proc/")) return;
  const Descriptor file(open(path, O_WRONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (fcntl(file.get(), F_GET_SEALS) == F_SEAL_SHRINK) set_in(file, Report::kLostPeer);
}

}  // namespace shardwise::launch
