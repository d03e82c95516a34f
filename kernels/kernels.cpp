#include "kernels/kernels.hpp"

#include "kernels/host/host_kernels.hpp"

namespace shardwise {

std::shared_ptr<Kernels> open_kernels(const DeviceChoice& choice) {
  const std::shared_ptr<Device> device = open_device(choice);
  if (choice.kind == DeviceKind::kHost) {
    return host::make_kernels(std::static_pointer_cast<HostDevice>(device));
  }
  std::shared_ptr<Kernels> kernels;
  SW_MODULE_FUNCTION("cuda", shardwise_make_gpu_kernels)(device, kernels);
  return kernels;
}

}  // namespace shardwise
