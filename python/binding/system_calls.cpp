// Lets a forked process read a data set without changing anything outside itself, and notes the
// files that it opens. That must hold for compiled code too, so it works on system calls.
//
// A seccomp filter turns each call that opens, removes or connects into SIGSYS. The handler notes
// the call in a log. It then makes the call itself, marked so that the filter lets it pass, or ends
// the process. A program that the process executes has no handler, and dies at its first such call.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <climits>
#include <csignal>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

// An entry of the log is one of these letters, a text and a NUL. The text is a path, but for the
// last kind, which says what the process was about to read from. _identity/files.py parses them.
enum Access : char { kRead = 'r', kUpdated = 'u', kWritten = 'w', kElsewhere = 'e' };

// The handler's own calls have this as their sixth argument, which none of them uses.
constexpr uint32_t kMark = 0x53574f4b;
// The major number of /dev/null, /dev/zero and /dev/urandom.
constexpr unsigned kMemoryDevices = 1;
// The C library makes and removes a file there for each new lock between processes.
constexpr std::string_view kSemaphores = "/dev/shm/sem.";

using Arguments = std::array<long, 4>;

int log_file = -1;

template <class T>
const T* pointed_at(long argument) {
  return reinterpret_cast<const T*>(argument);  // NOLINT(performance-no-int-to-ptr)
}

// Makes a call past the filter, and returns its result as the kernel does.
long call_marked(long number, const Arguments& given) {
  const long result = syscall(number, given[0], given[1], given[2], given[3], 0L, long{kMark});
  return result < 0 ? -errno : result;
}

void note(Access access, std::string_view folder, const char* text) {
  const auto piece = [](const void* data, size_t bytes) {
    return iovec{const_cast<void*>(data), bytes};
  };
  const std::array pieces = {piece(&access, 1), piece(folder.data(), folder.size()),
                             piece("/", folder.empty() ? 0 : 1), piece(text, strlen(text) + 1)};
  if (writev(log_file, pieces.data(), pieces.size()) < 0) _exit(1);
}

// Notes a path that may be relative to the descriptor `folder`, as for openat.
void note_path(Access access, int folder, const char* path) {
  std::array<char, 32> link{"/proc/self/cwd"};
  if (folder != AT_FDCWD) {
    constexpr std::string_view kDescriptors = "/proc/self/fd/";
    std::to_chars(&link[kDescriptors.copy(link.data(), link.size())], &link.back(), folder);
  }
  std::array<char, PATH_MAX> start{};
  const ssize_t length = path[0] == '/' ? 0 : readlink(link.data(), start.data(), start.size());
  note(access, {start.data(), static_cast<size_t>(std::max<ssize_t>(length, 0))}, path);
}

[[noreturn]] void end_before(Access access, int folder, const char* path) {
  note_path(access, folder, path);
  _exit(0);
}

// A file that exists is opened for reading even if more was asked for, as databases do. What is
// appended to a file is discarded.
long open_file(int folder, const char* path, long flags, long mode) {
  const auto open_as = [&](const char* file, long how) {
    return call_marked(SYS_openat, {folder, reinterpret_cast<long>(file), how, mode});
  };
  struct stat status {};
  const bool exists = fstatat(folder, path, &status, 0) == 0;
  const bool is_harmless = S_ISDIR(status.st_mode) || (flags & O_PATH) != 0 ||
                           (S_ISCHR(status.st_mode) && major(status.st_rdev) == kMemoryDevices);
  if (is_harmless || (!exists && (flags & O_CREAT) == 0) ||
      std::string_view(path).starts_with(kSemaphores)) {
    return open_as(path, flags);
  }
  const long wish = flags & O_ACCMODE;
  if ((flags & O_APPEND) != 0 && (wish == O_WRONLY || !exists)) {
    note_path(kWritten, folder, path);
    return open_as("/dev/null", wish);
  }
  if (!exists || wish == O_WRONLY || (flags & (O_TRUNC | O_EXCL)) != 0) {
    end_before(kWritten, folder, path);
  }
  if (!S_ISREG(status.st_mode)) end_before(kElsewhere, folder, path);  // It gives its bytes once.
  note_path(wish == O_RDONLY ? kRead : kUpdated, folder, path);
  return open_as(path, flags & ~(O_ACCMODE | O_CREAT));
}

// The C library asks local services about users, as for `~` in a path, and can do without them.
long refuse_connection(const sockaddr_un& address) {
  const std::string_view path = address.sun_family == AF_UNIX ? address.sun_path : "";
  if (path.starts_with("/var/run/nscd/") || path.starts_with("/run/systemd/")) return -ENOENT;
  note(kElsewhere, {}, "a connection");
  _exit(0);
}

constexpr std::array kWatched = {
#ifdef SYS_open  // Later architectures have only the calls that take a folder.
    SYS_open,   SYS_creat,    SYS_unlink,   SYS_rename,    SYS_rmdir,
#endif
    SYS_openat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_truncate, SYS_connect};

long carry_out(long number, const Arguments& given) {
  if (number == SYS_connect) return refuse_connection(*pointed_at<sockaddr_un>(given[1]));
  const bool has_folder = number == SYS_openat || number == SYS_unlinkat ||
                          number == SYS_renameat || number == SYS_renameat2;
  const int folder = has_folder ? static_cast<int>(given[0]) : AT_FDCWD;
  const char* path = pointed_at<char>(given[has_folder ? 1 : 0]);
  if (number == SYS_openat) return open_file(folder, path, given[2], given[3]);
#ifdef SYS_open
  if (number == SYS_open) return open_file(folder, path, given[1], given[2]);
#endif
  if (!std::string_view(path).starts_with(kSemaphores)) end_before(kWritten, folder, path);
  return call_marked(number, given);
}

void on_system_call(int /*signal*/, siginfo_t* event, void* context) {
  const int saved_errno = errno;
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
  auto& r = machine.gregs;
  r[REG_RAX] = carry_out(event->si_syscall, {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10]});
#elif defined(__aarch64__)
  Arguments given{};
  std::copy_n(machine.regs, given.size(), given.begin());
  machine.regs[0] = carry_out(event->si_syscall, given);
#else
  note(kElsewhere, {}, "files that cannot be watched on this processor");
  _exit(0);
#endif
  errno = saved_errno;
}

// Returns a program of classic BPF. Each jump counts the instructions that it skips.
std::vector<sock_filter> make_filter() {
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[5])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kMark, kWatched.size() + 1, 0),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  auto to_trap = static_cast<uint8_t>(kWatched.size());
  for (const uint32_t number : kWatched) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, to_trap--, 0));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP));
  return filter;
}

void watch_system_calls(int log) {
  log_file = log;
  struct sigaction action {};
  action.sa_sigaction = on_system_call;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGSYS, &action, nullptr);
  std::vector<sock_filter> filter = make_filter();
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    note(kElsewhere, {}, "files that cannot be watched, since this kernel has no seccomp");
    _exit(0);
  }
}

}  // namespace

// It is for a process that has just been forked, and so has one thread. Nothing undoes it.
void bind_system_calls(nb::module_& module) {
  module.def("watch_system_calls", watch_system_calls, "log"_a);
}

}  // namespace shardwise::python
