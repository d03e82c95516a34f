// Opens the kernels of a device, and makes tensor tables for them.
#include "kernels/kernels.hpp"

#include "kernels/host/host_kernels.hpp"

namespace shardwise {

TensorTable Kernels::make_table(std::vector<TableEntry> entries) const {
  constexpr size_t kMaxElements = size_t{1} << 40;  // Refused before a table of gigabytes is built.
  size_t elements = 0;
  for (const TableEntry& entry : entries) elements = plus(elements, entry.tensor.count);
  require(elements <= kMaxElements, "a list of ", elements, " elements is past the limit of 2^40");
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
