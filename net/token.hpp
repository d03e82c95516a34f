// The secret key that the ranks of one group share, and prove to each other when they connect.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardwise::net {

struct Token {
  static Token random();
  // Derives a token from `known`, which all the ranks have and which may have crossed the network
  // in the clear, and from SHARDWISE_TOKEN, which never does.
  static Token of_job(std::string_view known);

  // The HMAC-SHA-256 of `text` under this key.
  Token sign(std::string_view text) const;
  // Compares in constant time.
  bool operator==(const Token& other) const;
  // Returns a number that can name the group without giving the token away.
  uint64_t id() const;

  std::array<unsigned char, 32> bytes{};
};

}  // namespace shardwise::net
