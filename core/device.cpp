#include "core/device.hpp"

#include "core/host/cores.hpp"
#include "core/host/host_device.hpp"
#include "core/log.hpp"

namespace shardwise {

std::shared_ptr<Device> open_device(const DeviceChoice& choice) {
  log_level();  // Everything starts here, so this is where a malformed setting is reported.
  if (choice.kind == DeviceKind::kHost) {
    return std::make_shared<HostDevice>(choice.threads > 0 ? choice.threads
                                                           : default_threads(choice.local_size));
  }
  std::shared_ptr<Device> device;
  SW_MODULE_FUNCTION("cuda", shardwise_open_gpu)(choice, device);
  return device;
}

std::vector<std::string> describe_gpus() {
  std::vector<std::string> lines;
  SW_MODULE_FUNCTION("cuda", shardwise_describe_gpus)(lines);
  return lines;
}

}  // namespace shardwise
