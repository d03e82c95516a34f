// Cuts a list of tensors into pieces, and copies the table to the device.
#include "kernels/tensor_table.hpp"

namespace shardwise {

TensorTable::TensorTable(Device& device, std::vector<TableEntry> entries, size_t piece_size) {
  size_t pieces = 0;
  for (TableEntry& entry : entries) {
    entry.first_piece = pieces;
    pieces += divide_up(entry.tensor.count, piece_size);
    bytes_ += entry.tensor.bytes();
  }

  std::vector<uint32_t> piece_entries;
  piece_entries.reserve(pieces);
  for (size_t i = 0; i < entries.size(); ++i) {
    piece_entries.insert(piece_entries.end(), divide_up(entries[i].tensor.count, piece_size), i);
  }

  auto storage = std::make_shared<Storage>();
  storage->device_entries = device.allocate_copy(entries);
  storage->piece_entries = device.allocate_copy(piece_entries);
  storage->entries = std::move(entries);
  view_ = {storage->device_entries.data<TableEntry>(), storage->piece_entries.data<uint32_t>(),
           pieces, piece_size};
  storage_ = std::move(storage);
}

}  // namespace shardwise
