// The target for what ranks tell each other outside of collectives: the notes of tagged messages,
// and the questions and answers of the read servers.
#include "comm/reads/gather_matcher.hpp"
#include "comm/reads/questions.hpp"
#include "tests/fuzz/samples.hpp"
#include "tests/fuzz/targets.hpp"

namespace shardwise::test::fuzz {
namespace {

// These follow the read servers' types. After the first, all data that can move does so.
enum NoteFrame : uint8_t { kNote = reads::kRelease + 1, kHastyNote };

constexpr size_t kRegionBytes = 64;

void hear_note(ScriptedPeer& peer, const net::Frame& frame) {
  peer.say(frame.body);
  if (frame.type == kNote) peer.settle();
  insist(peer.has_intact_sends(), "a send's buffer is only read");
  for (const messages::RequestPtr& request : peer.requests()) {
    const size_t bytes = request->transfer.buffer.bytes();
    insist(!request->is_done || bytes == ScriptedPeer::kSmall || request->bytes_moved == bytes,
           "a message is done only once all of it has moved");
  }
  peer.conversation().describe_unmatched();
}

// Gives the matcher of a rank in the middle of the tree its frames, and returns its answers.
size_t match_gathers(reads::GatherMatcher& matcher, const net::Frame& frame) {
  net::Unpacker in(frame.body);
  if (frame.type == reads::kGather) {
    return matcher.ask({.rank = 1, .ticket = 1}, in.take<reads::GatherQuestion>()).answers.size();
  }
  if (frame.type == reads::kAnswer) return matcher.hear(in.take<reads::Verdict>()).answers.size();
  require(frame.type == reads::kSettle, "its type is unknown");
  const auto position = in.take<reads::GatherPosition>();
  return matcher.settle(position, in.take<reads::Verdict>()).answers.size();
}

bool run_messages(std::string_view bytes) {
  ScriptedPeer peer;
  reads::GatherMatcher matcher(2, false);
  size_t questions = 0;
  size_t answers = 0;
  return accepts_stream(bytes, [&](const net::Frame& frame) {
    if (frame.type == kNote || frame.type == kHastyNote) {
      hear_note(peer, frame);
    } else if (frame.type == reads::kRead) {
      const auto read = net::Unpacker(frame.body).take<reads::ReadQuestion>();
      read.require_within(kRegionBytes);
      insist(read.offset <= kRegionBytes && read.bytes <= kRegionBytes - read.offset,
             "a read stays in its region");
    } else if (frame.type == reads::kProgress) {
      insist(reads::pack_progress(reads::parse_progress(frame.body)).size() <= frame.body.size(),
             "an answer has no more counts than it has bytes for");
    } else {
      questions += frame.type == reads::kGather ? 1 : 0;
      answers += match_gathers(matcher, frame);
      insist(answers <= questions, "no question is answered twice");
    }
  });
}

}  // namespace

Target messages_target() {
  using enum messages::Note::Kind;
  constexpr size_t kSmall = ScriptedPeer::kSmall;
  constexpr size_t kLarge = ScriptedPeer::kLarge;
  const auto note = [](messages::Note::Kind kind, size_t bytes, bool is_from_sender) {
    return net::Frame::of(kNote, ScriptedPeer::note(kind, bytes, is_from_sender));
  };
  const auto gather = net::Frame::of(reads::kGather, reads::GatherQuestion{.position = {1, 1}});
  return {.name = "messages",
          .run = run_messages,
          .samples = {stream_of({note(kOffer, kSmall, true), note(kOffer, kLarge, true),
                                 note(kStart, kLarge, true)}),
                      stream_of({note(kWaiting, kLarge, false), note(kAccept, kLarge, false),
                                 note(kReceipt, kLarge, false), note(kReceipt, kSmall, false)}),
                      stream_of({net::Frame::of(reads::kRead, reads::ReadQuestion{0, 8, 56}),
                                 {reads::kProgress, reads::pack_progress({{1, 2, true, false}})},
                                 gather,
                                 gather,
                                 net::Frame::of(reads::kAnswer, reads::Verdict::kTogether),
                                 net::Frame::of(reads::kSettle, reads::GatherPosition{2, 0},
                                                reads::Verdict::kBehind)})}};
}

}  // namespace shardwise::test::fuzz
