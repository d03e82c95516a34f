// Connects a communicator's GPUs. All ranks try p2p if it is chosen, and fall back to NCCL
// together.
#include "comm/gpu_transport.hpp"

#include <set>

#include "comm/communicator.hpp"
#include "core/environment.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"

namespace shardwise {

std::string asked_transport() {
  std::string asked = env_text("SHARDWISE_TRANSPORT").value_or("");
  require(asked.empty() || asked == "shm" || asked == "mpi" || asked == "nccl" || asked == "p2p",
          "SHARDWISE_TRANSPORT is \"", asked, "\", but must be shm, mpi, nccl or p2p");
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

void Communicator::connect_gpus() {
  const std::string asked = asked_transport();
  const bool requires_p2p = asked == "p2p";
  const std::string label =
      cat("sw_comm_create on CUDA", membership_.workload == Workload::kLight ? ", lightweight" : "",
          requires_p2p || asked == "nccl" ? cat(" with SHARDWISE_TRANSPORT=", asked) : "");
  const std::vector<uint64_t> gpus = share(fingerprint(device().identity()), label);
  const bool share_a_gpu = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  // NCCL is large, and is not loaded for a job that will not use it.
  const uint8_t lacks_nccl = !requires_p2p && !share_a_gpu && !has_nccl();
  const bool all_have_nccl = std::ranges::max(share(lacks_nccl, label)) == 0;
  const HostLink link{*host_transport_, host_transport_->health()};

  if (choose_gpu_transport(asked, share_a_gpu, all_have_nccl).tries_p2p) {
    try {
      require(membership_.topology == nullptr, "the ranks are on several machines");
      require(size() <= kMaxP2pRanks, size(), " ranks are past its limit of ", kMaxP2pRanks);
      all_or_none(label, [&] {
        SW_MODULE_FUNCTION("cuda", shardwise_connect_p2p)(membership_, link, device(), transport_);
      });
      is_p2p_ = true;
      return;
    } catch (const Error& error) {
      transport_ = host_transport_;
      link.health.check();
      const std::string message = cat("the p2p transport cannot be used: ", error.what());
      if (requires_p2p) fail(Status::kUnavailable, message);
      log(LogLevel::kError, cat(message, ". Trying NCCL."));
    }
  }
  all_or_none(label, [] { nccl_version(); });
  SW_MODULE_FUNCTION("cuda", shardwise_connect_nccl)(membership_, link, device(), transport_);
  run_on_host(barrier(label));  // No rank may leave while another is still connecting.
}

}  // namespace shardwise
