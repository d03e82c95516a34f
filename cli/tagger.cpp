#include "tagger.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <system_error>

namespace shardwise::cli {
namespace {

// A longer line is broken, so that one with no end takes bounded memory.
constexpr size_t kMaxLine = size_t{1} << 20;
// What a pipe holds.
constexpr size_t kChunk = size_t{64} << 10;

void write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR && errno != EAGAIN) return;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

int stream_of(size_t pipe) { return pipe % 2 == 0 ? STDOUT_FILENO : STDERR_FILENO; }

}  // namespace

Tagger::Pipe::Pipe() {
  if (pipe2(ends.data(), O_CLOEXEC) == 0) return;
  throw std::system_error(errno, std::generic_category(), "cannot make a pipe for --tag");
}

Tagger::Tagger(int ranks) : pipes_(2 * ranks + 1), thread_([this] { relay(); }) {}

Tagger::~Tagger() {
  write_all(pipes_.back().ends[1], "\n");
  thread_.join();
  for (const Pipe& pipe : pipes_) {
    for (const int end : pipe.ends) close(end);
  }
}

void Tagger::capture(int local_rank, const std::string& rank) const {
  for (const size_t i : {2 * local_rank, 2 * local_rank + 1}) {
    dup2(pipes_[i].ends[1], stream_of(i));
    write_all(stream_of(i), "[" + rank + "] \n");
  }
}

// The ranks have ended when the last pipe speaks, so one more round takes all that they wrote.
void Tagger::relay() {
  std::vector<pollfd> watched;
  for (const Pipe& pipe : pipes_) watched.push_back({pipe.ends[0], POLLIN, 0});
  std::string chunk(16 * kChunk, '\0');
  for (int rounds_left = 2; rounds_left > 0; rounds_left -= watched.back().revents != 0 ? 1 : 0) {
    while (poll(watched.data(), watched.size(), -1) < 0) {
    }
    for (size_t i = 0; i + 1 < pipes_.size(); ++i) {
      const ssize_t bytes =
          watched[i].revents != 0 ? read(watched[i].fd, chunk.data(), chunk.size()) : 0;
      if (bytes > 0) pass_on(pipes_[i], {chunk.data(), static_cast<size_t>(bytes)}, stream_of(i));
    }
  }
  for (size_t i = 0; i + 1 < pipes_.size(); ++i) {
    if (!pipes_[i].unfinished.empty()) pass_on(pipes_[i], "\n", stream_of(i));
  }
}

// A carriage return ends a line too, or a progress bar would never show.
void Tagger::pass_on(Pipe& pipe, std::string_view bytes, int to) {
  std::string& text = pipe.unfinished += bytes;
  if (text.size() > kMaxLine && text.find('\n') == std::string::npos) text += '\n';
  std::string lines;
  size_t start = 0;
  for (size_t end = 0; (end = text.find_first_of("\r\n", start)) != std::string::npos;
       start = end + 1) {
    if (text.compare(end, 2, "\r\n") == 0) ++end;
    if (pipe.tag.empty()) {
      pipe.tag = text.substr(start, end - start);
    } else {
      lines.append(pipe.tag).append(text, start, end + 1 - start);
    }
  }
  text.erase(0, start);
  write_all(to, lines);
}

}  // namespace shardwise::cli
