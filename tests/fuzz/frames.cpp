// The target for the bytes of a socket: the frames, the handshake, the messages with which ranks
// join, and those of RPC.
#include <algorithm>

#include "comm/failure_note.hpp"
#include "comm/join_tracker.hpp"
#include "net/handshake.hpp"
#include "rpc/messages.hpp"
#include "tests/fuzz/targets.hpp"

namespace shardwise::test::fuzz {
namespace {

// It follows the types of RPC, and has a Hello and a FailureNote.
constexpr uint8_t kJoinFrame = 100;
constexpr int kJoiningRanks = 3;

// Returns a frame with the length of `mask`, in which the mask's set bits are flipped.
net::Frame flipped(net::Frame frame, std::string_view mask) {
  frame.body.resize(mask.size());
  for (size_t i = 0; i < mask.size(); ++i) frame.body[i] ^= mask[i];
  return frame;
}

// No input can guess a proof, since the challenges are random. So the input is a mask, which
// damages each of the three frames of a true handshake in turn.
void shake_hands(std::string_view mask) {
  const net::Token token;
  for (int damaged = 0; damaged < 3; ++damaged) {
    bool is_intact = true;
    const auto carry = [&](int turn, const net::Frame& sent) {
      net::Frame arrived = turn == damaged ? flipped(sent, mask) : sent;
      is_intact &= arrived.body.starts_with(sent.body);
      return arrived;
    };
    auto caller = net::Handshake::of_caller(token, 1, 0);
    auto callee = net::Handshake::of_callee();
    is_accepted([&] {
      const net::Frame response = caller.take(carry(0, callee.challenge())).value();
      const bool is_admitted = callee.accept(carry(1, response), token, 0);
      insist(is_admitted == is_intact, "a callee admits an intact response, and no other");
      if (is_admitted) caller.take(carry(2, callee.proof()));
    });
    insist(caller.is_done() == is_intact, "a handshake succeeds if it is intact, and only then");
  }
}

void join(JoinTracker& tracker, net::Unpacker in) {
  const auto hello = in.take<Hello>();
  const size_t absent = tracker.absent().size();
  tracker.admit(hello, "here");
  insist(hello.rank > 0 && hello.rank < kJoiningRanks && tracker.absent().size() == absent - 1,
         "each rank joins once");
  const auto failure = in.take<FailureNote>();
  insist(std::strlen(failure.error().what()) <= failure.text.size(), "a note's text ends in it");
}

void parse_body(const net::Frame& frame, JoinTracker& tracker) {
  const net::Unpacker in(frame.body);
  const auto insist_is_inside = [&](std::string_view part) {
    insist(part.data() >= frame.body.data() && part.end() <= frame.body.data() + frame.body.size(),
           "a message's fields lie in its body");
  };
  if (frame.type == net::Handshake::kFrameType) shake_hands(frame.body);
  if (frame.type == kJoinFrame) join(tracker, in);
  if (frame.type == rpc::kCall) insist_is_inside(rpc::CallMessage::parse(in).data);
  if (frame.type == rpc::kReply) insist_is_inside(rpc::ReplyMessage::parse(in).data);
  if (frame.type == rpc::kArrival) insist_is_inside(rpc::ArrivalMessage::parse(in).label);
}

bool run_frames(std::string_view bytes) {
  net::FrameParser parser(rpc::kMaxPayloadBytes);
  JoinTracker tracker({.size = kJoiningRanks, .timeout = 60});
  std::string again;
  const bool is_valid = is_accepted([&] {
    for (size_t at = 0; at < bytes.size();) {
      const std::span<char> room = parser.room();
      insist(!room.empty() && room.size() <= std::max<size_t>(at, 256 << 10),
             "memory grows with the bytes that have come");
      // The input also chooses how it is cut into reads.
      const size_t read =
          bytes.copy(room.data(), std::min<size_t>(room.size(), 1 + uint8_t(bytes[at])), at);
      at += read;
      const std::optional<net::Frame> frame = parser.advance(read);
      if (!frame) continue;
      again += stream_of({*frame});
      insist(again == bytes.substr(0, at), "the frames are the bytes that have come");
      parse_body(*frame, tracker);
    }
  });
  return is_valid && again == bytes;
}

}  // namespace

Target frames_target() {
  const Hello hello{.version = Hello::kVersion,
                    .rank = 1,
                    .size = kJoiningRanks,
                    .seconds_left = 5,
                    .timeout = 5};
  return {
      .name = "frames",
      .run = run_frames,
      .samples = {
          stream_of({rpc::CallMessage{1, false, "f", "data"}.frame(),
                     rpc::ReplyMessage{1, rpc::ReplyMessage::kResult, "reply"}.frame(),
                     rpc::ArrivalMessage{3, "word"}.frame(),
                     {rpc::kGoodbye, {}}}),
          stream_of({net::Frame::of(kJoinFrame, hello, FailureNote::of(Status::kFile, "gone"))}),
          stream_of({{net::Handshake::kFrameType, std::string(net::Handshake::kMaxBytes, '\0')}})}};
}

}  // namespace shardwise::test::fuzz
