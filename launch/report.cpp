// Keeps a Report in a memfd: a byte for each flag, the progress, the timeout, and then the text.
#include "launch/report.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "core/error.hpp"

namespace shardwise::launch {
namespace {

// The offsets of the progress, of the timeout and of the text.
constexpr off_t kProgress = 8;
constexpr off_t kTimeout = 16;
constexpr off_t kStart = 24;

// This process's kShowsLife, and the process that has mapped it. A forked worker maps its own.
std::atomic<std::atomic<char>*> life_flag = nullptr;
std::atomic<pid_t> life_flag_owner = 0;

}  // namespace

// F_SEAL_SHRINK tells a report from any other file that a stale path may lead to.
Report::Report() : file_(memfd_create("shardwise report", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (!file_ || fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) fail_system("make a report");
}

std::optional<Report> Report::named_by(const char* variable) {
  const char* path = std::getenv(variable);
  if (path == nullptr || !std::string_view(path).starts_with("/proc/")) return std::nullopt;
  Descriptor file(open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (fcntl(file.get(), F_GET_SEALS) != F_SEAL_SHRINK) return std::nullopt;
  return Report(std::move(file));
}

std::string Report::path() const { return cat("/proc/", getpid(), "/fd/", file_.get()); }

void Report::set(Flag flag) const {
  if (pwrite(file_.get(), "1", 1, flag) != 1) fail_system("pass on a result");
}

void Report::clear(Flag flag) const {
  if (pwrite(file_.get(), "", 1, flag) != 1) fail_system("watch a worker");
}

bool Report::has(Flag flag) const {
  char value = 0;
  return pread(file_.get(), &value, 1, flag) == 1 && value != 0;
}

std::atomic<char>& Report::map(Flag flag) const {
  set(flag);  // The file must reach that far.
  void* start = mmap(nullptr, kProgress, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (start == MAP_FAILED) fail_system("map a report");
  return static_cast<std::atomic<char>*>(start)[flag];
}

void Report::set_timeout(double seconds) const {
  if (pwrite(file_.get(), &seconds, sizeof seconds, kTimeout) < 0) fail_system("report a timeout");
}

double Report::timeout() const {
  double seconds = 0;
  return pread(file_.get(), &seconds, sizeof seconds, kTimeout) > 0 ? seconds : 0;
}

void Report::set_progress(uint64_t progress) const {
  if (pwrite(file_.get(), &progress, sizeof progress, kProgress) < 0)
    fail_system("report progress");
}

uint64_t Report::progress() const {
  uint64_t progress = 0;
  return pread(file_.get(), &progress, sizeof progress, kProgress) > 0 ? progress : 0;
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

void tell_supervisor(Report::Flag flag) noexcept {
  despite_errors([&] {
    if (const auto report = Report::named_by(kReportVariable)) report->set(flag);
  });
}

void tell_supervisor_progress(uint64_t progress) noexcept {
  despite_errors([&] {
    if (const auto report = Report::named_by(kReportVariable)) report->set_progress(progress);
  });
}

void tell_supervisor_timeout(double seconds) noexcept {
  despite_errors([&] {
    const auto report = Report::named_by(kReportVariable);
    if (report && seconds > report->timeout()) report->set_timeout(seconds);
  });
}

void tell_supervisor_to_watch() noexcept {
  despite_errors([&] {
    const auto report = Report::named_by(kReportVariable);
    if (!report || life_flag_owner == getpid()) return;
    life_flag = &report->map(Report::kShowsLife);
    life_flag_owner = getpid();
    report->set(Report::kIsWatched);
  });
}

void show_life() noexcept {
  std::atomic<char>* flag = life_flag.load(std::memory_order_acquire);
  if (flag != nullptr && flag->load(std::memory_order_relaxed) == 0) *flag = 1;
}

}  // namespace shardwise::launch
