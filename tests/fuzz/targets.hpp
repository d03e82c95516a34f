// The fuzz targets, which run the library's parsers of files and of messages on any bytes.
//
// `make fuzz` runs them under libFuzzer, and targets_test.cpp runs them briefly with a fixed seed.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "net/frame.hpp"

namespace shardwise::test::fuzz {

struct Target {
  const char* name;
  // Returns whether the parsers have accepted all of `bytes`. It aborts if they have accepted what
  // later code could not rely on.
  bool (*run)(std::string_view bytes);
  // Valid inputs, from which the others are made.
  std::vector<std::string> samples;
};

Target safetensors_target();
Target manifest_target();
Target index_target();
Target frames_target();
Target messages_target();
Target launchers_target();
Target snapshots_target();

inline std::vector<Target> all_targets() {
  return {safetensors_target(), manifest_target(),  index_target(),    frames_target(),
          messages_target(),    launchers_target(), snapshots_target()};
}

// Aborts unless `condition` holds. An exception could be taken for a parser's refusal.
inline void insist(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

// Returns false if `read` throws an Error. Any other exception is a finding.
template <class Read>
bool is_accepted(const Read& read) {
  try {
    read();
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Returns frames as they go over a socket. That is the input of a target with several messages.
inline std::string stream_of(const std::vector<net::Frame>& frames) {
  std::string bytes;
  for (const net::Frame& frame : frames) bytes += net::header_of(frame) + frame.body;
  return bytes;
}

// Gives each frame of a stream to `take`, until that or the stream is refused.
template <class Take>
bool accepts_stream(std::string_view bytes, const Take& take) {
  return is_accepted([&] {
    net::FrameParser parser(bytes.size());
    bool is_between_frames = true;
    while (!bytes.empty()) {
      const std::span<char> room = parser.room();
      const size_t read = bytes.copy(room.data(), room.size());
      bytes.remove_prefix(read);
      const std::optional<net::Frame> frame = parser.advance(read);
      is_between_frames = frame.has_value();
      if (frame) take(*frame);
    }
    require(is_between_frames, "it ends too soon");
  });
}

}  // namespace shardwise::test::fuzz
