// A list of tensors as kernels see it: in device memory, and cut into pieces of work.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/device.hpp"

namespace shardwise {

struct TableEntry {
  Buffer tensor;
  // Where the tensor lies in the flat buffers that a kernel is given, in elements.
  size_t offset = 0;
  // Which coefficients update it.
  size_t param = 0;
  // Set by the table.
  size_t first_piece = 0;
};

// Part of one tensor.
struct Piece {
  uint32_t entry;
  size_t first;
  size_t count;
};

// Tables of tensors with the same counts have the same pieces.
struct TableView {
  const TableEntry* entries = nullptr;
  const uint32_t* piece_entries = nullptr;
  size_t pieces = 0;
  size_t piece_size = 0;

  SW_HOST_DEVICE Piece piece(size_t index) const {
    const uint32_t entry = piece_entries[index];
    const size_t first = (index - entries[entry].first_piece) * piece_size;
    const size_t left = entries[entry].tensor.count - first;
    return {entry, first, left < piece_size ? left : piece_size};
  }
  SW_HOST_DEVICE Buffer slice(Piece piece) const {
    return entries == nullptr ? Buffer{}
                              : entries[piece.entry].tensor.slice(piece.first, piece.count);
  }
  SW_HOST_DEVICE size_t flat_offset(Piece piece) const {
    return entries[piece.entry].offset + piece.first;
  }
};

// Copies share one immutable table, so queued work can keep it alive.
class TensorTable {
 public:
  // A table that is absent: its slices are empty.
  TensorTable() = default;
  TensorTable(Device& device, std::vector<TableEntry> entries, size_t piece_size);

  const TableView& view() const { return view_; }
  // The host's copy.
  std::span<const TableEntry> entries() const {
    return storage_ ? std::span(storage_->entries) : std::span<const TableEntry>();
  }
  size_t bytes() const { return bytes_; }

 private:
  struct Storage {
    std::vector<TableEntry> entries;
    Memory device_entries;
    Memory piece_entries;
  };

  std::shared_ptr<const Storage> storage_;
  TableView view_;
  size_t bytes_ = 0;
};

}  // namespace shardwise
