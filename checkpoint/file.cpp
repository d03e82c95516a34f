#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <random>
#include <thread>

#include "core/deadline.hpp"
#include "core/host/listing.hpp"
#include "core/timeouts.hpp"

namespace shardwise::checkpoint {
namespace {

// Appended pieces are gathered up to this size, unless they have a quarter of it by themselves.
constexpr size_t kPendingBytes = size_t{256} << 10;
// The disk is started on each run of this size, so that `finish` has less to wait for.
constexpr size_t kWritebackBytes = size_t{8} << 20;

// Calls fsync, and counts it as done on a file system that has no such operation.
bool sync_if_possible(const Descriptor& file) {
  return fsync(file.get()) == 0 || errno == EINVAL || errno == ENOTSUP;
}

}  // namespace

void fail_on(const Path& path, std::string_view action) {
  const int code = errno;
  fail(Status::kFile, path.native(), ": cannot ", action, ": ",
       std::generic_category().message(code));
}

File File::open(const Path& path, Links links) {
  const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | (links == Links::kRefuse ? O_NOFOLLOW : 0);
  Descriptor descriptor(::open(path.c_str(), flags));
  if (!descriptor && errno == ENOENT) {
    is_present(path);  // This clears a failed look-up that a network file system has cached.
    descriptor = Descriptor(::open(path.c_str(), flags));
  }
  require_file(
      descriptor || errno != ELOOP || links == Links::kFollow, path.native(),
      ": it is a symbolic link, which could lead out of the checkpoint; copy the file instead");
  struct stat status {};
  if (!descriptor || fstat(descriptor.get(), &status) != 0) fail_on(path, "open it");
  require_file(S_ISREG(status.st_mode), path.native(), ": it is not a regular file");
  File file(path, std::move(descriptor));
  file.size_ = status.st_size;
  file.changed_ = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  return file;
}

File File::in_memory(Path name, uint64_t size, Reader reader) {
  File file(std::move(name), {});
  file.size_ = size;
  file.reader_ = std::move(reader);
  return file;
}

void File::resume() {
  if (descriptor_ || reader_) return;
  File again = open(path_, Links::kFollow);
  require_file(again.size_ == size_ && again.changed_ == changed_, path_.native(),
               ": it has changed while it was being read");
  descriptor_ = std::move(again.descriptor_);
}

File File::create(const Path& path) {
  Descriptor descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor) fail_on(path, "create it");
  return {path, std::move(descriptor)};
}

File File::overwrite(const Path& path) {
  Descriptor descriptor(::open(path.c_str(), O_WRONLY | O_TRUNC | O_NOFOLLOW | O_CLOEXEC));
  if (!descriptor) fail_on(path, "open it");
  return {path, std::move(descriptor)};
}

void File::read(uint64_t offset, std::span<std::byte> into) const {
  require_file(offset + into.size() <= size_, path_.native(), ": it is cut short");
  if (reader_) return reader_(offset, into);
  for (size_t done = 0; done < into.size();) {
    const ssize_t got =
        pread(descriptor_.get(), into.data() + done, into.size() - done, offset + done);
    if (got < 0 && errno != EINTR) fail_on(path_, "read it");
    require_file(got != 0, path_.native(), ": it is cut short");
    done += std::max<ssize_t>(got, 0);
  }
}

std::string File::read_all(uint64_t limit) const {
  require_file(size_ <= limit, path_.native(), ": its ", size_, " bytes are past the limit of ",
               limit);
  std::string text(size_, '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::append(std::span<const std::byte> bytes) {
  if (pending_.size() + bytes.size() >= kPendingBytes) {
    write_now(pending_);
    pending_.clear();
  }
  if (bytes.size() >= kPendingBytes / 4 && pending_.empty()) return write_now(bytes);
  pending_.insert(pending_.end(), bytes.begin(), bytes.end());
}

void File::write_now(std::span<const std::byte> bytes) {
  // Writing past this limit would get the process killed.
  rlimit limit{};
  require_file(getrlimit(RLIMIT_FSIZE, &limit) != 0 || size_ + bytes.size() <= limit.rlim_cur,
               path_.native(), ": cannot write it: `ulimit -f` allows too little");
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t put = write(descriptor_.get(), bytes.data() + done, bytes.size() - done);
    if (put < 0 && errno != EINTR) fail_on(path_, "write it");
    done += std::max<ssize_t>(put, 0);
  }
  size_ += bytes.size();
  if (size_ - written_back_ < kWritebackBytes) return;
  sync_file_range(descriptor_.get(), written_back_, size_ - written_back_, SYNC_FILE_RANGE_WRITE);
  written_back_ = size_;
}

void File::finish() {
  write_now(pending_);
  if (!sync_if_possible(descriptor_) || close(descriptor_.release()) != 0) {
    fail_on(path_, "write it to disk");
  }
}

void rename_file(const Path& from, const Path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_on(to, "put it in place");
}

bool is_present(const Path& path) {
  const Path named = path.has_filename() ? path : path.parent_path();
  const Path parent = named.has_parent_path() ? named.parent_path() : ".";
  struct stat status {};
  for (const Deadline deadline(timeouts::kFileLookUp); lstat(named.c_str(), &status) != 0;) {
    if (errno != ENOENT || parent == named || !is_present(parent)) return false;
    std::error_code ignored;
    const std::vector<std::string> names = names_in(parent.c_str(), ignored);
    if (std::ranges::find(names, named.filename().native()) == names.end()) return false;
    // An attempt to create the name makes Linux look it up anew. This one can never succeed.
    if (link("/", named.c_str()) != 0 && lstat(named.c_str(), &status) == 0) return true;
    require_file(!deadline.passed(), named.native(),
                 ": its folder lists it, but it cannot be looked up");
    std::this_thread::sleep_for(std::chrono::duration<double>(timeouts::kFileLookUpPoll));
  }
  return true;
}

bool is_folder(const Path& path) {
  struct stat status {};
  return is_present(path) && stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

void check_is_local(const Path& path) {
  const std::string& text = path.native();
  const size_t slash = text.find('/');
  const char* cause = nullptr;
  if (text.starts_with('~') || text.starts_with('$')) {
    cause = "starts with something that only a shell expands: expand it first";
  } else if (slash != text.npos && slash > 0 && text[slash - 1] == ':') {
    cause = "is a URL, but checkpoints need a mounted file system";
  }
  if (cause == nullptr) return;
  fail(Status::kArgument, "the path \"", text, "\" ", cause,
       ". For a folder that really has this name, put \"./\" in front.");
}

void sync_folder(const Path& folder) {
  const Descriptor descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor || !sync_if_possible(descriptor)) fail_on(folder, "write it to disk");
}

void make_folder(const Path& folder) {
  if (is_folder(folder)) return;
  const Path parent = folder.parent_path().empty() ? "." : folder.parent_path();
  std::error_code ignored;
  if (parent != folder && !std::filesystem::exists(parent, ignored)) make_folder(parent);
  if (mkdir(folder.c_str(), 0777) != 0 &&
      (errno != EEXIST || !std::filesystem::is_directory(folder, ignored))) {
    fail_on(folder, "make a folder of that name");
  }
  sync_folder(parent_of(folder));
}

// Only the kernel can resolve dots, since they may follow a link.
Path parent_of(const Path& path) {
  const Path named = path.has_filename() ? path : path.parent_path();
  if (named.filename() == "." || named.filename() == "..") return named / "..";
  return named.has_parent_path() ? named.parent_path() : ".";
}

std::vector<Path> list_folder(const Path& folder) {
  std::error_code error;
  std::vector<Path> paths;
  for (const std::string& name : names_in(folder.c_str(), error)) paths.push_back(folder / name);
  require_file(!error || error == std::errc::no_such_file_or_directory, folder.native(),
               ": cannot list it: ", error.message());
  return paths;
}

void remove_files(const Path& folder, const std::function<bool(const std::string&)>& is_unwanted) {
  std::error_code ignored;
  for (const std::string& name : names_in(folder.c_str(), ignored)) {
    if (is_unwanted(name)) unlink((folder / name).c_str());
  }
}

std::string hex(uint64_t value) {
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[value >> shift & 15];
  return digits;
}

std::string random_tag() {
  std::random_device entropy;
  return hex(uint64_t{entropy()} << 32 | entropy());
}

}  // namespace shardwise::checkpoint
