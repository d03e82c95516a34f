// Tokens, on libsodium's HMAC-SHA-256.
#include "net/token.hpp"

#include <sodium.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "core/environment.hpp"

namespace shardwise::net {
namespace {

Token hmac(std::string_view key, std::string_view text) {
  const auto bytes_in = [](std::string_view view) {
    return reinterpret_cast<const unsigned char*>(view.data());
  };
  static_assert(sizeof(Token) == crypto_auth_hmacsha256_BYTES);
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, bytes_in(key), key.size());
  crypto_auth_hmacsha256_update(&state, bytes_in(text), text.size());
  Token result;
  crypto_auth_hmacsha256_final(&state, result.bytes.data());
  return result;
}

}  // namespace

Token Token::random() {
  std::random_device entropy;
  std::array<uint32_t, sizeof(Token) / sizeof(uint32_t)> words{};
  std::ranges::generate(words, std::ref(entropy));
  Token token;
  std::memcpy(token.bytes.data(), words.data(), sizeof words);
  return token;
}

Token Token::of_job(std::string_view known) {
  return hmac(env_text("SHARDWISE_TOKEN").value_or(""), known);
}

Token Token::sign(std::string_view text) const {
  return hmac({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, text);
}

bool Token::operator==(const Token& other) const {
  return crypto_verify_32(bytes.data(), other.bytes.data()) == 0;
}

uint64_t Token::id() const {
  uint64_t id = 0;
  std::memcpy(&id, sign("id").bytes.data(), sizeof id);
  return id;
}

}  // namespace shardwise::net
