// Reads the ranks' pipes on a thread, and tags their lines.
#include "tagger.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <system_error>

#include "core/timeouts.hpp"

namespace shardwise::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kDrain =
    std::chrono::duration_cast<Clock::duration>(Seconds(timeouts::kOutputDrain));
constexpr int kPollMilliseconds = static_cast<int>(1000 * timeouts::kOutputPoll);
// A longer line is broken, so that one with no end takes bounded memory.
constexpr size_t kMaxLine = size_t{1} << 20;
// The most that a pipe holds.
constexpr size_t kChunk = size_t{1} << 20;
// A rank's first line is this and its tag. After a restart another rank may have the same pipe, in
// which the last may have left half a line.
constexpr std::string_view kTagMark("\0shardwise tag", 14);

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

Tagger::Tagger(int ranks) : pipes_(2 * size_t(ranks)), thread_([this] { relay(); }) {}

Tagger::~Tagger() {
  for (const Pipe& pipe : pipes_) close(pipe.ends[1]);
  have_ranks_ended_ = true;
  thread_.join();
  for (const Pipe& pipe : pipes_) close(pipe.ends[0]);
}

void Tagger::capture(int local_rank, const std::string& rank) const {
  for (const size_t i : {2 * local_rank, 2 * local_rank + 1}) {
    dup2(pipes_[i].ends[1], stream_of(i));
    write_all(stream_of(i), std::string(kTagMark) + "[" + rank + "] \n");
  }
}

// Relays until all pipes are closed. A process that a rank has started may hold them for good, so
// this goes on only briefly after the ranks have ended.
void Tagger::relay() {
  std::vector<pollfd> watched;
  watched.reserve(pipes_.size());
  for (const Pipe& pipe : pipes_) watched.push_back({pipe.ends[0], POLLIN, 0});
  std::string chunk(kChunk, '\0');
  auto give_up = Clock::time_point::max();
  size_t open = pipes_.size();
  for (bool is_last = false; open > 0 && !is_last;) {
    if (have_ranks_ended_) give_up = std::min(give_up, Clock::now() + kDrain);
    is_last = Clock::now() >= give_up;
    if (poll(watched.data(), watched.size(), kPollMilliseconds) <= 0) continue;
    for (size_t i = 0; i < pipes_.size(); ++i) {
      if (watched[i].revents == 0) continue;
      const ssize_t bytes = read(watched[i].fd, chunk.data(), chunk.size());
      if (bytes > 0) pass_on(pipes_[i], {chunk.data(), static_cast<size_t>(bytes)}, stream_of(i));
      if (bytes != 0) continue;
      watched[i].fd = -1;
      --open;
    }
  }
  for (size_t i = 0; i < pipes_.size(); ++i) {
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
    const std::string_view line = std::string_view(text).substr(start, end + 1 - start);
    const size_t mark = line.find(kTagMark);
    if (mark > 0) lines.append(pipe.tag).append(line.substr(0, mark));
    if (mark == std::string_view::npos) continue;
    if (mark > 0) lines += '\n';
    pipe.tag = line.substr(mark + kTagMark.size());
    pipe.tag.pop_back();
  }
  text.erase(0, start);
  write_all(to, lines);
}

}  // namespace shardwise::cli
