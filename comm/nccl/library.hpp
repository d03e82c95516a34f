// NCCL's C interface, as far as we use it. The library is loaded at run time, so a build needs no
// NCCL, and a PyTorch program shares the one that PyTorch has loaded.
#pragma once

#include <climits>

#include "core/cuda/runtime.hpp"

namespace shardwise::nccl {

// These have the layout and the values of nccl.h's types. The simulator is compiled against that
// header, so the tests compare the two.
// NOLINTBEGIN(performance-enum-size)
enum class Result : int { kSuccess = 0, kInProgress = 7 };
enum class DataType : int {
  kI8 = 0,
  kU8 = 1,
  kI32 = 2,
  kU32 = 3,
  kI64 = 4,
  kU64 = 5,
  kF16 = 6,
  kF32 = 7,
  kF64 = 8,
  kBF16 = 9
};
enum class RedOp : int { kSum = 0, kProd = 1, kMax = 2, kMin = 3 };
// NOLINTEND(performance-enum-size)

using Comm = struct OpaqueComm*;

struct UniqueId {
  char bytes[128];
};

// ncclConfig_t as of 2.17. Earlier releases read a prefix, and later ones default the rest.
struct Config {
  static constexpr int kUnset = INT_MIN;

  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21700;
  int blocking = kUnset;
  int cga_cluster_size = kUnset;
  int min_ctas = kUnset;
  int max_ctas = kUnset;
  const char* net_name = nullptr;
};

struct Library {
  // Throws kUnavailable, with the reason, if there is no NCCL or it is too old.
  static const Library& get();

  std::string version_text() const;
  // Release 2.26 hangs at random in non-blocking mode.
  bool can_be_non_blocking() const { return version / 100 != 226; }

  // NCCL's version code: 22809 means 2.28.9.
  int version = 0;

  Result (*get_unique_id)(UniqueId*);
  Result (*comm_init_rank_config)(Comm*, int size, UniqueId, int rank, Config*);
  Result (*comm_get_async_error)(Comm, Result*);
  Result (*comm_finalize)(Comm);
  Result (*comm_destroy)(Comm);
  Result (*comm_abort)(Comm);
  // Null before 2.28.7.
  Result (*comm_revoke)(Comm, int flags);
  const char* (*get_error_string)(Result);
  const char* (*get_last_error)(Comm);

  Result (*group_start)();
  Result (*group_end)();
  Result (*all_reduce)(const void*, void*, size_t, DataType, RedOp, Comm, cudaStream_t);
  Result (*reduce_scatter)(const void*, void*, size_t, DataType, RedOp, Comm, cudaStream_t);
  Result (*reduce)(const void*, void*, size_t, DataType, RedOp, int root, Comm, cudaStream_t);
  Result (*all_gather)(const void*, void*, size_t, DataType, Comm, cudaStream_t);
  Result (*broadcast)(const void*, void*, size_t, DataType, int root, Comm, cudaStream_t);
  Result (*send)(const void*, size_t, DataType, int peer, Comm, cudaStream_t);
  Result (*recv)(void*, size_t, DataType, int peer, Comm, cudaStream_t);
};

}  // namespace shardwise::nccl
