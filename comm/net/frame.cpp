#include "comm/net/frame.hpp"

#include <xxhash.h>

#include <random>
#include <utility>

#include "core/environment.hpp"

namespace shardwise::net {
namespace {

struct Header {
  std::array<char, 3> mark = {'S', 'W', 'F'};
  uint8_t type = 0;
  uint32_t bytes = 0;
};

constexpr size_t kFirstBytes = size_t{256} << 10;

}  // namespace

Token Token::random() {
  std::random_device entropy;
  const auto word = [&] { return uint64_t{entropy()} << 32 | entropy(); };
  return {{word(), word()}, {word(), word()}};
}

Token Token::from(std::string_view text) {
  const auto key = [&](uint64_t seed) {
    const XXH128_hash_t hash = XXH3_128bits_withSeed(text.data(), text.size(), seed);
    return Key{hash.low64, hash.high64};
  };
  return {key(1), key(2)};
}

Token Token::of_job(std::string_view known) {
  return from(pack(known, env_text("SHARDWISE_TOKEN").value_or("")));
}

std::string header_of(const Frame& frame) {
  return pack(Header{.type = frame.type, .bytes = static_cast<uint32_t>(frame.body.size())});
}

std::span<char> FrameParser::room() {
  if (filled_ == bytes_.size())
    bytes_.resize(std::min(wanted_, std::max(kFirstBytes, 2 * filled_)));
  return std::span(bytes_).subspan(filled_);
}

std::optional<Frame> FrameParser::advance(size_t bytes) {
  filled_ += bytes;
  if (filled_ < wanted_) return std::nullopt;
  std::string whole = std::exchange(bytes_, {});
  if (part_ == Part::kKey) {
    const auto shown = Unpacker(whole).take<Key>();
    // Without a branch between the words, whose timing would tell that one was right.
    require(((shown[0] ^ key_[0]) | (shown[1] ^ key_[1])) == 0, "it lacks the job's token");
    expect(Part::kHeader, sizeof(Header));
    return std::nullopt;
  }
  if (part_ == Part::kHeader) {
    const auto header = Unpacker(whole).take<Header>();
    require(header.mark == Header().mark, "it is not a frame");
    require(header.bytes <= max_body_, "its ", header.bytes, " bytes are past the limit of ",
            max_body_);
    type_ = header.type;
    whole.clear();
    if (header.bytes > 0) return expect(Part::kBody, header.bytes), std::nullopt;
  }
  expect(Part::kHeader, sizeof(Header));
  return Frame{type_, std::move(whole)};
}

void FrameParser::expect(Part part, size_t bytes) {
  part_ = part;
  wanted_ = bytes;
  filled_ = 0;
}

}  // namespace shardwise::net
