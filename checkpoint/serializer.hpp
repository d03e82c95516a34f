// The serializer: turns the state of engines into a manifest, and into one rank's shard of it.
// What it takes of each parameter is the tensors whose StateSpec says that they are saved. Those
// that an engine keeps in fewer bits are written as fp32, which they come back from bit for bit.
#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/engine/state_calls.hpp"

namespace shardwise::checkpoint {

// Named bytes of the caller's, as sw_blob.
struct Blob {
  std::string name;
  std::span<const std::byte> bytes;
  bool per_rank;
};

// Returns the names of the tensors that are saved with a parameter besides its weights.
std::vector<std::string> saved_states(const EngineState& engine, size_t param);
// Returns those of such names that are the optimizer's state.
std::vector<std::string> optimizer_states(std::vector<std::string> states);

// A manifest that lacks its generation, time and files, and the tensors of one of its shard files.
// It refers to the memory of the engines and of the caller, and so must be written before training
// goes on, unless it is detached.
class Serializer {
 public:
  // Gives the files in which a parameter lies.
  using PiecesOf = std::function<std::vector<StoredPiece>(size_t param)>;

  // Takes this rank's part of a checkpoint. That is its slice of each tensor, so that replicas
  // share the writing. Only rank 0 takes buffers and shared blobs.
  Serializer(const std::vector<EngineState>& engines, const std::vector<Blob>& blobs,
             const std::vector<Param>& buffers, bool skip_frozen);
  // Takes those pieces of one engine that lie in `file`. It reads nothing from the device, so the
  // engine may be busy, and the step counts and the loss scale wait for `read_progress`.
  Serializer(const EngineState& engine, size_t file, const PiecesOf& pieces_of)
      : device_(&engine.context.device()), manifest_(add_engine(engine, file, pieces_of)) {}

  // Copies all tensors to host memory of the serializer's own.
  void detach();

  // Writes the shard to a file, with checksums of its data.
  FileChecksum write(File file) const;
  // Writes the shard to host memory, with no checksums of its data. `in_memory` gives its size and
  // its header's checksum beforehand.
  void write(std::byte* memory) const;
  FileChecksum in_memory() const;

  Manifest& manifest() { return manifest_; }

 private:
  struct TensorData {
    static TensorData on_host(ConstBuffer plain) {
      return {{const_cast<void*>(plain.data), plain.count, {plain.dtype}}, plain.dtype};
    }
    size_t bytes() const { return values.count * size_of(dtype); }
    bool is_plain() const { return values.encoding == Encoding{dtype}; }
    // Copies `length` bytes of what is written, from `offset` on.
    void copy_to(void* host, size_t offset, size_t length) const;

    EncodedBuffer values;
    // The type in which they are written.
    Dtype dtype;
    // The device that has the values, or null if they are on the host.
    Device* device = nullptr;
  };

  void add(std::string key, const ElementType& type, TensorData data);
  Manifest add_engine(const EngineState& engine, size_t file, const PiecesOf& pieces_of);
  void add_piece(const EngineState& engine, size_t param, size_t first, size_t count);
  void add_buffer(const Param& buffer);

  Device* device_;
  // These two run parallel.
  std::vector<TensorInfo> tensors_;
  std::vector<TensorData> data_;
  Arena copies_;
  Manifest manifest_;
};

Metadata shard_metadata();

// Copies an idle engine's step counts and loss scale from its device into its manifest.
void read_progress(const EngineState& engine, Manifest& manifest);

}  // namespace shardwise::checkpoint
