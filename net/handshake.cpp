#include "net/handshake.hpp"

namespace shardwise::net {

Token Handshake::proof_by(std::string_view role) const {
  return token_.sign(pack(role, callers_challenge_, callees_challenge_, caller_, callee_));
}

std::optional<Frame> Handshake::take(const Frame& frame) {
  require(frame.type == 0 && !is_done_, "it is out of turn");
  Unpacker fields(frame.body);
  if (is_caller_ && !has_answered_) {
    callees_challenge_ = fields.take<Token>();
    has_answered_ = true;
    return Frame{0, pack(caller_, callers_challenge_, proof_by("caller"))};
  }
  if (!is_caller_) {
    caller_ = fields.take<int>();
    callers_challenge_ = fields.take<Token>();
  }
  const bool is_proved = fields.take<Token>() == proof_by(is_caller_ ? "callee" : "caller");
  require(is_proved && caller_ >= 0, "it lacks the job's token");
  is_done_ = true;
  if (is_caller_) return std::nullopt;
  return Frame{0, pack(proof_by("callee"))};
}

}  // namespace shardwise::net
