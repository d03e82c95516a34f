// The key that the ranks of one network share.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardwise::net {

struct Token {
  static Token random();
  // From what the ranks all know, which may have crossed the network in the clear, and from
  // SHARDWISE_TOKEN, which never does.
  static Token of_job(std::string_view known);

  // The HMAC-SHA-256 of `text` under this key.
  Token sign(std::string_view text) const;
  // In constant time.
  bool operator==(const Token& other) const;
  // A number for names, which does not give the token away.
  uint64_t id() const;

  std::array<unsigned char, 32> bytes{};
};

}  // namespace shardwise::net
