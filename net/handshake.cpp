// Makes and checks the proofs of a handshake.
#include "net/handshake.hpp"

namespace shardwise::net {

Token Handshake::proof_by(std::string_view role) const {
  return token_.sign(pack(role, callers_challenge_, callees_challenge_, caller_, callee_));
}

bool Handshake::accept(const Frame& response, const Token& token, int rank) {
  Unpacker fields(response.body);
  token_ = token;
  callee_ = rank;
  caller_ = fields.take<int>();
  callers_challenge_ = fields.take<Token>();
  is_done_ = fields.take<Token>() == proof_by("caller") && caller_ >= 0;
  return is_done_;
}

std::optional<Frame> Handshake::take(const Frame& frame) {
  const auto value = Unpacker(frame.body).take<Token>();
  if (!std::exchange(has_responded_, true)) {
    callees_challenge_ = value;
    return Frame::of(kFrameType, caller_, callers_challenge_, proof_by("caller"));
  }
  require(value == proof_by("callee"), "it lacks the job's token");
  is_done_ = true;
  return std::nullopt;
}

}  // namespace shardwise::net
