// Opens the kernels of a device, and makes tensor tables for them.
#include "kernels/kernels.hpp"

#include "kernels/host/host_kernels.hpp"

namespace shardwise {

NormParts Kernels::norm_parts(const TensorTable& table, size_t entry, const double* blocks) const {
  const auto& tensor = table.entries()[entry].tensor;
  const size_t first_piece = table.entries()[entry].first_piece;
  const size_t piece_size = table.view().piece_size;
  const size_t first = divide_up(first_piece, pieces_per_block());
  const size_t end = (first_piece + divide_up(tensor.count, piece_size)) / pieces_per_block();
  if (first >= end) return {.head = tensor};
  const auto start_of = [&](size_t block) {
    return std::min(tensor.count, (block * pieces_per_block() - first_piece) * piece_size);
  };
  return {.blocks = blocks + first,
          .block_count = end - first,
          .head = tensor.slice(0, start_of(first)),
          .tail = tensor.slice(start_of(end), tensor.count - start_of(end))};
}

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
