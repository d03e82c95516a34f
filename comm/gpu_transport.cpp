// Reads SHARDWISE_TRANSPORT, and looks for NCCL.
#include "comm/gpu_transport.hpp"

#include "comm/transport.hpp"
#include "core/environment.hpp"

namespace shardwise {

std::string asked_transport() {
  std::string asked = env_text("SHARDWISE_TRANSPORT").value_or("");
  constexpr std::array kKnown = {"", "shm", "ucx", "mpi", "tcp", "nccl", "p2p"};
  require(std::ranges::count(kKnown, asked) > 0, "SHARDWISE_TRANSPORT is \"", asked,
          "\", but must be shm, ucx, mpi, tcp, nccl or p2p");
  return asked;
}

std::string nccl_version() {
  std::string version;
  SW_MODULE_FUNCTION("cuda", shardwise_nccl_version)(version);
  return version;
}

bool has_nccl() {
  try {
    return !nccl_version().empty();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace shardwise
