// The format of a frame's header, and the parser.
#include "net/frame.hpp"

#include <utility>

namespace shardwise::net {
namespace {

struct Header {
  std::array<char, 3> mark = {'S', 'W', 'F'};
  uint8_t type = 0;
  uint32_t bytes = 0;
};

static_assert(sizeof(Header) == kHeaderBytes);

// The room that a body starts with. It doubles whenever it is full.
constexpr size_t kFirstBytes = size_t{256} << 10;

}  // namespace

std::string header_of(const Frame& frame) {
  return pack(Header{.type = frame.type, .bytes = static_cast<uint32_t>(frame.body.size())});
}

std::span<char> FrameParser::room() {
  const size_t grown = std::min(wanted_, std::max(kFirstBytes, 2 * filled_));
  if (filled_ == bytes_.size()) bytes_.resize(grown);
  return std::span(bytes_).subspan(filled_);
}

std::optional<Frame> FrameParser::advance(size_t bytes) {
  filled_ += bytes;
  if (filled_ < wanted_) return std::nullopt;
  std::string whole = std::exchange(bytes_, {});
  filled_ = 0;
  if (!std::exchange(is_in_body_, true)) {
    const auto header = Unpacker(whole).take<Header>();
    require(header.mark == Header().mark, "it is not a frame");
    require(header.bytes <= max_body_, "its ", header.bytes, " bytes are past the limit of ",
            max_body_);
    type_ = header.type;
    wanted_ = header.bytes;
    if (wanted_ > 0) return std::nullopt;
    whole.clear();
  }
  is_in_body_ = false;
  wanted_ = kHeaderBytes;
  return Frame{.type = type_, .body = std::move(whole)};
}

}  // namespace shardwise::net
