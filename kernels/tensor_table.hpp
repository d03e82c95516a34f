// A list of tensors as kernels see it, so that one launch covers all of them, whatever their sizes.
//
// Each tensor is cut into *pieces* of `piece_size` elements, of which its last may be shorter. A
// piece is the work of one warp, or of one host thread. The table has two arrays in device memory:
// an entry for each tensor, and the index of its entry for each piece. So a worker finds its piece
// in two loads, with no search, at a cost of 4 bytes for each piece. A table is built once, and a
// launch passes only pointers to it.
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
  // The index of the coefficients that update it.
  size_t param = 0;
  // The index of its first piece, which the table sets.
  size_t first_piece = 0;
};

// A range of the elements of one tensor.
struct Piece {
  uint32_t entry;
  size_t first;
  size_t count;
};

// A table as a kernel's argument. Tables of tensors with the same counts have the same pieces.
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

// Owns a table. Copies share one immutable table, so queued work can keep it alive.
class TensorTable {
 public:
  // A table that is absent: its slices are empty.
  TensorTable() = default;
  TensorTable(Device& device, std::vector<TableEntry> entries, size_t piece_size);

  const TableView& view() const { return view_; }
  // The entries, in host memory.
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
