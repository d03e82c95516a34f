// The frames between the ranks' read servers. No I/O is done here.
#pragma once

#include "comm/call_progress.hpp"
#include "net/frame.hpp"

namespace shardwise::reads {

// The most that one request may read.
constexpr size_t kChunkBytes = size_t{1} << 20;

// The types of frames. The fields of a question follow its ticket, as do those of an answer.
enum FrameType : uint8_t {
  // Questions. The fields are: a ReadQuestion; a GatherQuestion; none.
  kRead = 1,
  kGather,
  kProgress,
  kAnswer,
  // For the matcher, with a position and a verdict.
  kSettle,
  kSubtreeLeft,
  kRelease
};

// Asks for bytes of the memory that a rank shares.
struct ReadQuestion {
  // Throws unless the bytes are at most one chunk, and lie in a region of that size.
  void require_within(size_t region_bytes) const {
    require(bytes <= kChunkBytes && bytes <= region_bytes && offset <= region_bytes - bytes,
            "it reads past the end of the memory");
  }

  uint64_t region;
  uint64_t offset;
  uint64_t bytes;
};

// Writes the answer to kProgress. It leaves out `is_an_engines`, which the asker knows itself.
inline std::string pack_progress(const std::vector<CallProgress::Count>& counts) {
  std::string answer = net::pack(uint64_t{counts.size()});
  for (const CallProgress::Count& count : counts) {
    answer += net::pack(count.communicator, count.begun, uint8_t{count.is_running});
  }
  return answer;
}

// Reads the answer to kProgress, and throws if it ends too soon.
inline std::vector<CallProgress::Count> parse_progress(std::string_view answer) {
  net::Unpacker in(answer);
  std::vector<CallProgress::Count> counts;
  for (auto left = in.take<uint64_t>(); left > 0; --left) {
    counts.push_back({.communicator = in.take<uint64_t>(),
                      .begun = in.take<uint64_t>(),
                      .is_running = in.take<uint8_t>() != 0,
                      .is_an_engines = false});
  }
  return counts;
}

}  // namespace shardwise::reads
