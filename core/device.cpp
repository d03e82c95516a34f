// Opens the host, or a GPU through the CUDA module.
#include "core/device.hpp"

#include "core/host/cores.hpp"
#include "core/host/host_device.hpp"
#include "core/log.hpp"

namespace shardwise {
namespace {

std::atomic<bool> used_cuda = false;

}  // namespace

std::string find_unreachable_gpus() {
  describe_gpus();  // Throws if there is no GPU, and notes that CUDA has been used.
  std::string pair;
  SW_MODULE_FUNCTION("cuda", shardwise_find_unreachable_gpus)(pair);
  return pair;
}

bool has_used_cuda() { return used_cuda; }

std::shared_ptr<Device> open_device(const DeviceChoice& choice) {
  log_level();  // Reports a malformed SHARDWISE_LOG, since every job opens a device early.
  if (choice.kind == DeviceKind::kHost) {
    return std::make_shared<HostDevice>(choice.threads > 0 ? choice.threads
                                                           : default_threads(choice.local_size));
  }
  std::shared_ptr<Device> device;
  SW_MODULE_FUNCTION("cuda", shardwise_open_gpu)(choice, device);
  used_cuda = true;
  return device;
}

std::vector<std::string> describe_gpus() {
  std::vector<std::string> lines;
  SW_MODULE_FUNCTION("cuda", shardwise_describe_gpus)(lines);
  used_cuda = true;
  return lines;
}

}  // namespace shardwise
