#pragma once

#include <string_view>

#include "net/frame.hpp"

namespace shardwise::test {

// Feeds `bytes` to a parser, and its frames to the parsers of RPC. Returns whether all was
// accepted, and aborts if the parser broke one of its promises.
bool fuzz_frames(std::string_view bytes);

}  // namespace shardwise::test
