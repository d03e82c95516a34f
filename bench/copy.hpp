// The limit for work that is bound by memory: the faster of two copies.
#pragma once

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "support.hpp"

namespace shardwise::bench {

#ifdef __x86_64__

[[gnu::target("avx512f")]] inline void stream_64_bytes_at_once(char* to, const char* from,
                                                               size_t bytes) {
  for (size_t i = 0; i < bytes; i += 64) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + i), _mm512_loadu_si512(from + i));
  }
}

// With stores that pass the cache, and so write a line without reading it first.
inline void copy_past_cache(char* to, const char* from, size_t bytes) {
  if (__builtin_cpu_supports("avx512f")) {
    stream_64_bytes_at_once(to, from, bytes);
  } else {
    for (size_t i = 0; i < bytes; i += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
  _mm_sfence();
}

#else

inline void copy_past_cache(char* to, const char* from, size_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif

// `to` and `bytes` are multiples of 64.
using Copy = void (*)(char* to, const char* from, size_t bytes);

// Returns the least that `time` gives for any of the copies.
template <class Time>
double fastest_copy(const Time& time) {
  const Copy plain = [](char* to, const char* from, size_t bytes) { std::memcpy(to, from, bytes); };
  const double seconds = time(plain);
  return std::min(seconds, time(copy_past_cache));
}

}  // namespace shardwise::bench
