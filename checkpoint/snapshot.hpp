// What one rank puts in a checkpoint. Every rank writes its slice, so replicas share the work.
#pragma once

#include "checkpoint/archive.hpp"
#include "sharding/engine.hpp"

namespace shardwise::checkpoint {

// As sw_blob.
struct Blob {
  std::string name;
  std::span<const std::byte> bytes;
  bool per_rank;
};

class Snapshot {
 public:
  // It refers to the engine's memory and to the caller's blobs and buffers, until `detach`.
  Snapshot(const EngineState& engine, const std::vector<Blob>& blobs,
           const std::vector<Param>& buffers);
  // Copies them.
  void detach();

  FileChecksum write(File file) const;
  // Only rank 0 has one, which lacks the generation, the time and the seals.
  Manifest& manifest() { return manifest_; }

 private:
  struct Part {
    ConstBuffer values;
    bool is_on_host;
  };

  void add(std::string key, const ElementType& type, Part part);
  void add_buffers(const Config& config, const std::vector<Param>& buffers);
  void add_tensors(const EngineState& engine, size_t param);
  void describe(const EngineState& engine);

  Device& device_;
  std::vector<Entry> entries_;
  std::vector<Part> parts_;
  Arena copies_;
  Manifest manifest_;
};

}  // namespace shardwise::checkpoint
