// The frames between workers. Parsing one throws if it is malformed, and keeps views into its body.
#pragma once

#include "net/frame.hpp"

namespace shardwise::rpc {

constexpr size_t kMaxPayloadBytes = size_t{1} << 30;
constexpr size_t kMaxNameBytes = 255;

enum FrameType : uint8_t { kCall = 1, kReply, kArrival, kGoodbye };

struct ReplyMessage {
  enum Kind : uint8_t { kResult, kHandlerFailed, kUnknownFunction, kRefused };

  uint64_t id;
  Kind kind;
  // The result, or the reason.
  std::string_view data;

  net::Frame frame() const { return net::Frame::of(kReply, id, kind, data); }
  static ReplyMessage parse(net::Unpacker in) {
    const ReplyMessage reply{in.take<uint64_t>(), in.take<Kind>(), in.text()};
    require(reply.kind <= kRefused, "its kind is unknown");
    return reply;
  }
};

struct CallMessage {
  uint64_t id;
  // Whether a handler makes the call, and so waits for it.
  bool is_nested;
  std::string_view function;
  std::string_view data;

  net::Frame frame() const { return net::Frame::of(kCall, id, uint8_t{is_nested}, function, data); }
  net::Frame reply(ReplyMessage::Kind kind, std::string_view bytes = {}) const {
    return ReplyMessage{.id = id, .kind = kind, .data = bytes}.frame();
  }
  static CallMessage parse(net::Unpacker in) {
    return {in.take<uint64_t>(), in.take<uint8_t>() != 0, in.text(), in.text()};
  }
};

// A worker has arrived at a barrier of the workers whose fingerprint is `group`. The label is the
// barrier's name, or in the shutdown the worker's count of calls.
struct ArrivalMessage {
  uint64_t group;
  std::string_view label;

  net::Frame frame() const { return net::Frame::of(kArrival, group, label); }
  static ArrivalMessage parse(net::Unpacker in) {
    const ArrivalMessage arrival{in.take<uint64_t>(), in.text()};
    require(arrival.label.size() <= kMaxNameBytes, "its word is too long");
    return arrival;
  }
};

}  // namespace shardwise::rpc
