// Which transport GPUs use.
#pragma once

#include <string>

namespace shardwise {

// What SHARDWISE_TRANSPORT says, or nothing. A process may have communicators on both devices, and
// each heeds only the names of its own.
std::string asked_transport();

// Throws kUnavailable, with the reason, if NCCL cannot be loaded.
std::string nccl_version();
bool has_nccl();

struct GpuChoice {
  bool tries_p2p;
  const char* reason;
};

inline GpuChoice choose_gpu_transport(const std::string& asked, bool share_a_gpu,
                                      bool all_have_nccl) {
  if (asked == "p2p" || asked == "nccl") return {asked == "p2p", "SHARDWISE_TRANSPORT asks for it"};
  if (share_a_gpu) return {true, "NCCL refuses ranks that share a GPU"};
  if (!all_have_nccl) return {true, "NCCL cannot be loaded"};
  return {false, "the p2p kernels have not yet passed their tests on two real GPUs"};
}

}  // namespace shardwise
