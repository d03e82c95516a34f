// How the two ends of a connection prove that they have the same token. No I/O is done here.
//
// The caller is the end that connects, and the callee the end that accepts. They send three frames:
//
//     callee: a random challenge
//     caller: the response, which is its rank, a challenge of its own, and a proof
//     callee: a proof
//
// A proof is an HMAC, under the token, of the prover's role, both challenges and both ranks. So it
// is worth nothing on another connection, to another rank, or sent back to its maker. The response
// names no service: the callee tries the token and rank of each of its own, at one HMAC each, and
// at most one fits. A caller without a token thus learns nothing but the challenge.
#pragma once

#include "net/frame.hpp"
#include "net/token.hpp"

namespace shardwise::net {

class Handshake {
 public:
  static constexpr uint8_t kFrameType = 0;
  // The size of the response, which is the longest of the three frames.
  static constexpr size_t kMaxBytes = 2 * sizeof(Token) + sizeof(int);

  static Handshake of_caller(const Token& token, int rank, int callee) {
    return {token, true, rank, callee};
  }
  static Handshake of_callee() { return {{}, false, -1, -1}; }

  // The callee's first frame.
  Frame challenge() const { return Frame::of(kFrameType, callees_challenge_); }
  // Returns whether the caller's `response` proves `token` to `rank`. If so, the callee is done.
  bool accept(const Frame& response, const Token& token, int rank);
  // The callee's last frame.
  Frame proof() const { return Frame::of(kFrameType, proof_by("callee")); }

  // Gives the caller the callee's next frame. For the challenge it returns the response. For the
  // proof it returns nothing, or throws if that is wrong.
  std::optional<Frame> take(const Frame& frame);

  bool is_caller() const { return is_caller_; }
  bool is_done() const { return is_done_; }
  // The other end's rank. A callee knows it once it is done.
  int peer() const { return is_caller_ ? callee_ : caller_; }

 private:
  Handshake(const Token& token, bool is_caller, int caller, int callee)
      : token_(token), is_caller_(is_caller), caller_(caller), callee_(callee) {}

  Token proof_by(std::string_view role) const;

  Token token_;
  bool is_caller_;
  int caller_;
  int callee_;
  // Each end draws both challenges, and replaces the other end's when that arrives.
  Token callers_challenge_ = Token::random();
  Token callees_challenge_ = Token::random();
  bool has_responded_ = false;
  bool is_done_ = false;
};

}  // namespace shardwise::net
