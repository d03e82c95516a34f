// Opens the kernels of a device, and makes tensor tables for them.
#include "kernels/kernels.hpp"

#include "kernels/host/host_kernels.hpp"

namespace shardwise {

TensorTable Kernels::make_table(std::vector<TableEntry> entries) const {
  size_t elements = 0;
  for (const TableEntry& entry : entries) elements = plus(elements, entry.tensor.count);
  return {*device_, std::move(entries), piece_size(elements)};
}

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
