// An engine's tensors, as values.
#pragma once

#include "tests/support/ranks.hpp"

namespace shardwise::test {

// Fetches it to each rank in turn.
inline Values whole_tensor(sw_engine* engine, const Rank& rank, size_t param, const char* name,
                           size_t count, sw_dtype dtype = SW_F32) {
  Bytes bytes(count * width_of(dtype));
  for (int root = 0; root < rank.size; ++root) {
    sw::check(sw_engine_get_tensor(engine, param, name, root == rank.rank ? bytes.data() : nullptr,
                                   bytes.size(), root, nullptr));
  }
  return decode(dtype, bytes);
}

// Collective.
inline bool is_alike_on_all_ranks(const Values& own, const Rank& rank, sw_comm* comm) {
  const Array first(rank.device, SW_F64, own);
  const TestStream stream(rank.device);
  sw::check(sw_broadcast(first.data(), first.data(), own.size(), SW_F64, 0, comm, stream));
  return same(first.read(stream), own);
}

struct Shard : sw_shard {
  Shard(sw_engine* engine, size_t param, const char* name) : sw_shard SW_SHARD_INIT {
    sw::check(sw_engine_shard(engine, param, name, this));
  }

  // An offloaded shard is used at once, as the host's memory.
  Values read(const TestStream& stream) const {
    return decode(dtype, usable(stream).read(data, count * width_of(dtype)));
  }
  void write(const Values& values, const TestStream& stream) const {
    usable(stream).write(data, encode(dtype, values));
  }

 private:
  TestStream usable(const TestStream& stream) const {
    return device == stream.device() ? stream : TestStream(device, false);
  }
};

// As this rank reads it without the others.
inline Values read_alone(sw_engine* engine, size_t param, const char* tensor, size_t count,
                         sw_dtype dtype, sw_stream stream) {
  Bytes bytes = encode(dtype, Values(count));
  sw::check(sw_engine_read(engine, param, tensor, bytes.data(), bytes.size(), stream));
  return decode(dtype, bytes);
}

}  // namespace shardwise::test
