// Chooses between the NCCL and the p2p transport for a communicator on GPUs.
#pragma once

#include <string>

namespace shardwise {

// Returns the value of SHARDWISE_TRANSPORT, or an empty string. A process may have communicators on
// both devices, and each ignores the names of the other device's transports.
std::string asked_transport();

// Returns NCCL's version. Throws kUnavailable, with the reason, if NCCL cannot be loaded.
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
