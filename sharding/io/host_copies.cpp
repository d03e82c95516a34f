#include "sharding/io/host_copies.hpp"

#include "kernels/host/loops.hpp"

namespace shardwise {
namespace {

constexpr size_t kChunkValues = size_t{1} << 18;

// Calls visit(first, part, staged) for each part of `values`. `staged` has its shape in host
// memory.
template <class Visit>
void for_each_chunk(const EncodedBuffer& values, const Visit& visit) {
  const EncodedBuffer largest = values.slice(0, std::min(values.count, kChunkValues));
  std::vector<std::byte> records(largest.stored().bytes());
  std::vector<std::byte> base(largest.base.bytes());
  for (size_t first = 0; first < values.count; first += kChunkValues) {
    const EncodedBuffer part = values.slice(first, std::min(kChunkValues, values.count - first));
    EncodedBuffer staged = part;
    staged.data = records.data();
    staged.base.data = base.data();
    visit(first, part, staged);
  }
}

}  // namespace

void read_decoded(const EncodedBuffer& from, Buffer to, const ByteReader& read) {
  for_each_chunk(from, [&](size_t first, const EncodedBuffer& part, const EncodedBuffer& staged) {
    read(part.stored(), staged.data);
    if (part.base.count > 0) read(part.base, staged.base.data);
    host::decode(staged, to.slice(first, part.count));
  });
}

void write_encoded(ConstBuffer from, const EncodedBuffer& to, Device& device) {
  for_each_chunk(to, [&](size_t first, const EncodedBuffer& part, const EncodedBuffer& staged) {
    host::encode(from.slice(first, part.count), staged);
    device.copy_now(part.data, staged.data, part.stored().bytes());
    if (part.base.count > 0) device.copy_now(part.base.data, staged.base.data, part.base.bytes());
  });
}

}  // namespace shardwise
