#include "tests/multinode/fuzz_frames.hpp"

#include "rpc/messages.hpp"

namespace shardwise::test {
namespace {

void insist(bool condition) {
  if (!condition) std::abort();
}

void parse_body(const net::Frame& frame) {
  const net::Unpacker in(frame.body);
  const auto is_inside = [&](std::string_view part) {
    return part.data() >= frame.body.data() && part.end() <= frame.body.data() + frame.body.size();
  };
  if (frame.type == rpc::kCall) insist(is_inside(rpc::CallMessage::parse(in).data));
  if (frame.type == rpc::kReply) insist(is_inside(rpc::ReplyMessage::parse(in).data));
  if (frame.type == rpc::kArrival) insist(is_inside(rpc::ArrivalMessage::parse(in).label));
}

}  // namespace

bool fuzz_frames(std::string_view bytes) {
  net::FrameParser parser(rpc::kMaxPayloadBytes);
  std::string again;
  size_t at = 0;
  try {
    while (at < bytes.size()) {
      const std::span<char> room = parser.room();
      insist(!room.empty() && room.size() <= std::max<size_t>(at, 256 << 10));
      // The input also chooses how it is cut into reads.
      const size_t read =
          bytes.copy(room.data(), std::min<size_t>(room.size(), 1 + uint8_t(bytes[at])), at);
      at += read;
      const std::optional<net::Frame> frame = parser.advance(read);
      if (!frame) continue;
      again += net::header_of(*frame) + frame->body;
      insist(again == bytes.substr(0, at));
      parse_body(*frame);
    }
  } catch (const Error&) {
    return false;
  }
  return again == bytes;
}

}  // namespace shardwise::test

#ifdef FUZZ_TARGET
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  shardwise::test::fuzz_frames({data, size});
  return 0;
}
#endif
