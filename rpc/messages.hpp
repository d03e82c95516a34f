// The frames between workers. Parsing one throws if it is malformed, and keeps views into its body.
#pragma once

#include "net/frame.hpp"

namespace shardwise::rpc {

constexpr size_t kMaxPayloadBytes = size_t{1} << 30;
constexpr size_t kMaxNameBytes = 255;

enum FrameType : uint8_t { kCall = 1, kReply, kNotice, kGoodbye };

struct CallMessage {
  uint64_t id;
  bool is_nested;
  std::string_view function;
  std::string_view data;

  net::Frame frame() const { return {kCall, net::pack(id, uint8_t{is_nested}, function, data)}; }
  static CallMessage parse(net::Unpacker in) {
    return {in.take<uint64_t>(), in.take<uint8_t>() != 0, in.text(), in.text()};
  }
};

struct ReplyMessage {
  enum Kind : uint8_t { kResult, kHandlerFailed, kUnknownFunction, kRefused };

  uint64_t id;
  Kind kind;
  // The result, or the reason.
  std::string_view data;

  net::Frame frame() const { return {kReply, net::pack(id, kind, data)}; }
  static ReplyMessage parse(net::Unpacker in) {
    const ReplyMessage reply{in.take<uint64_t>(), in.take<Kind>(), in.text()};
    require(reply.kind <= kRefused, "its kind is unknown");
    return reply;
  }
};

// A worker has come to a meeting of the workers whose fingerprint is `circle`.
struct NoticeMessage {
  uint64_t circle;
  std::string_view word;

  net::Frame frame() const { return {kNotice, net::pack(circle, word)}; }
  static NoticeMessage parse(net::Unpacker in) {
    const NoticeMessage notice{in.take<uint64_t>(), in.text()};
    require(notice.word.size() <= kMaxNameBytes, "its word is too long");
    return notice;
  }
};

}  // namespace shardwise::rpc
