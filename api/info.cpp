// sw_info: a table of the devices and transports that work here, and why any does not.
//
// Each probe throws if its subject is unavailable. Some call `asked_transport` or `describe_gpus`
// only because those throw for a malformed SHARDWISE_TRANSPORT, or if there is no GPU.
#include "api/bytes.hpp"
#include "bootstrap/launch_env.hpp"
#include "bootstrap/ucx.hpp"
#include "comm/gpu_transport.hpp"
#include "comm/shm/rendezvous.hpp"
#include "comm/transport.hpp"
#include "core/host/cores.hpp"
#include "kernels/host/loops.hpp"

namespace shardwise {
namespace {

// Returns a row with what `probe` finds, or with the error that it throws.
std::string row(std::string name, const std::function<std::string()>& probe) {
  name.resize(8, ' ');
  try {
    return cat("  ", name, probe(), "\n");
  } catch (const Error& error) {
    return cat("  ", name, "unavailable: ", error.what(), "\n");
  }
}

std::string describe_host() {
  return cat(usable_cores(), " cores, ",
             default_threads(bootstrap::LaunchEnv().local_size().value_or(1)), " kernel threads, ",
             host::instruction_set(), " vector instructions, ", machine_memory() >> 20, " MiB");
}

std::string describe_cuda() {
  std::string text;
  int index = 0;
  for (const std::string& gpu : describe_gpus()) {
    text += cat(text.empty() ? "" : "\n          ", "GPU ", index++, ": ", gpu);
  }
  return text;
}

std::string describe_shm() {
  asked_transport();
  shm::check_support();
  return "host buffers, between the processes of this machine";
}

std::string describe_ucx() {
  const std::string version = bootstrap::ucx_version();
  bootstrap::check_ucx_is_allowed();
  return cat("host buffers, between machines, with UCX ", version);
}

std::string describe_tcp() {
  asked_transport();
  return "control between machines, and their host buffers, slowly, without UCX or MPI";
}

// Only one MPI can be loaded into a process, so this looks no further than the modules' files.
std::string describe_mpi() {
  asked_transport();
  const bool open_mpi = has_module("openmpi");
  const bool mpich = has_module("mpich");
  if (!open_mpi && !mpich) fail(Status::kUnavailable, "this build of Shardwise has no MPI module");
  return cat("host buffers, between machines, with ", open_mpi ? "Open MPI" : "",
             open_mpi && mpich ? " or " : "", mpich ? "MPICH" : "");
}

std::string describe_nccl() {
  asked_transport();
  describe_gpus();
  return cat("CUDA buffers, between the GPUs of any machines, with NCCL ", nccl_version());
}

std::string describe_p2p() {
  asked_transport();
  const std::string pair = find_unreachable_gpus();
  return cat("CUDA buffers, between up to ", kMaxP2pRanks, " ranks of this machine, ",
             pair.empty() ? "whose GPUs all have peer access" : cat("but ", pair));
}

std::string describe_choice(bool share_a_gpu) {
  describe_gpus();
  const GpuChoice choice = choose_gpu_transport(asked_transport(), share_a_gpu, has_nccl());
  return cat(choice.tries_p2p ? "p2p, if its self-check passes" : "nccl", ": ", choice.reason);
}

}  // namespace
}  // namespace shardwise

using namespace shardwise;

sw_status sw_info(sw_bytes** text) {
  return guarded([&] {
    sw_bytes*& result = cleared(text, "text");
    std::string info = cat("Shardwise " SHARDWISE_VERSION "\n",                                  //
                           "devices\n", row("host", describe_host), row("cuda", describe_cuda),  //
                           "transports\n", row("shm", describe_shm), row("ucx", describe_ucx),
                           row("mpi", describe_mpi), row("tcp", describe_tcp),
                           row("nccl", describe_nccl), row("p2p", describe_p2p),  //
                           "CUDA ranks use, if their GPUs are\n",
                           row("apart", [] { return describe_choice(false); }),
                           row("shared", [] { return describe_choice(true); }));
    result = new sw_bytes{std::move(info)};
  });
}
