// How the two ends of a connection prove that they have the job's token. No I/O is done here.
//
//     callee: a random challenge
//     caller: its rank, a challenge of its own, and a proof
//     callee: a proof
//
// A proof is an HMAC of the prover's role, both challenges and both ranks. So it is worth nothing
// on another connection, to another rank, or sent back to its maker.
#pragma once

#include "net/frame.hpp"
#include "net/token.hpp"

namespace shardwise::net {

class Handshake {
 public:
  // No frame of it is longer.
  static constexpr size_t kMaxBytes = 2 * sizeof(Token) + sizeof(int);

  static Handshake of_caller(const Token& token, int rank, int callee) {
    return {token, true, rank, callee};
  }
  static Handshake of_callee(const Token& token, int rank) { return {token, false, -1, rank}; }

  // The callee's first frame.
  Frame challenge() const { return {0, pack(callees_challenge_)}; }
  // Takes the other end's next frame, and returns the answer if one is due. Throws if it is wrong.
  std::optional<Frame> take(const Frame& frame);

  bool is_done() const { return is_done_; }
  // The other end's rank, or -1 while a caller has yet to prove it.
  int peer() const { return is_caller_ ? callee_ : is_done_ ? caller_ : -1; }

 private:
  Handshake(const Token& token, bool is_caller, int caller, int callee)
      : token_(token), is_caller_(is_caller), caller_(caller), callee_(callee) {}

  Token proof_by(std::string_view role) const;

  Token token_;
  bool is_caller_;
  int caller_;
  int callee_;
  // Each end replaces the other's when it hears it.
  Token callers_challenge_ = Token::random();
  Token callees_challenge_ = Token::random();
  bool has_answered_ = false;
  bool is_done_ = false;
};

}  // namespace shardwise::net
