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

constexpr size_t kFirstBytes = size_t{256} << 10;

}  // namespace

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
