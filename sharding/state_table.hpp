// The table of the tensors that an engine keeps for each parameter.
//
// Allocation (StateStore), the plan and the memory report (memory_use), get and set (TensorIo) and
// checkpoints all read this table. A new kind of state is a new row in StateTable::specs_of.
#pragma once

#include <map>

#include "core/encoding.hpp"
#include "sharding/layout.hpp"

namespace shardwise {

// The names of the tensors that include/shardwise/state.h shows.
namespace tensor {
constexpr const char* kWeights = "weights";
constexpr const char* kMaster = "master";
constexpr const char* kGrad = "grad";
constexpr const char* kStep = "step";
inline constexpr std::array kMoments = {"moment1", "moment2"};
// These three are no rows of the table: the weights as a pass gets them, the reduced gradient
// wherever that lies, and what this rank has yet to reduce.
constexpr const char* kPassWeights = "weights/pass";
constexpr const char* kGradSum = "grad/sum";
constexpr const char* kLocalGrad = "grad/local";
// If weights travel as differences: this rank's shard of them as all ranks last got it. It tells
// the program's writes from the codec's error, and lets a resumed run go on with the same bits.
constexpr const char* kSentWeights = "weights.sent";

// These are the engine's own copies. The caller's names cannot have a slash.
// The reduced gradient on the device, when the optimizer reads a copy of it on the host.
constexpr const char* kDeviceGrad = "staging/grad";
// The new weights that an offloaded update casts on the host.
constexpr const char* kHostWeights = "staging/weights";
// With 8-bit state, what extends a 16-bit "master".
constexpr const char* kCorrection = "master/correction";
// The weights in 8 bits, as stage 3 gathers them between machines.
constexpr const char* kEncodedWeights = "staging/encoded";
// Up to stage 2, the encoded differences that a step sends between machines.
constexpr const char* kEncodedDifferences = "staging/differences";
// A model's buffers, flattened for a broadcast.
constexpr const char* kFlatBuffers = "staging/buffers";
}  // namespace tensor

// The bytes that a rank holds, as sw_memory_report.
struct MemoryUse {
  size_t weights = 0;
  size_t gradients = 0;
  size_t optimizer = 0;
  size_t buffers = 0;
  size_t offloaded = 0;
  // How much of the above the activations can have between the steps.
  size_t idle = 0;
};

// One tensor of one parameter.
struct StateSpec {
  // kHost is pinned memory beside a GPU.
  enum class Place : uint8_t { kDevice, kHost };
  enum class Storage : uint8_t {
    // A flat buffer for each bucket, of which a rank holds its shard, or all.
    kShard,
    kWhole,
    // No buffer of its own: it is the weights, the caller's tensor, or a single value.
    kInWeights,
    kCallers,
    kScalar
  };
  // The other ranks that reach it in place. With kReplicas the shard group may read it too.
  enum class Peers : uint8_t { kNone, kShardGroup, kReplicas };

  std::string name;
  Encoding encoding = {};
  Place place = Place::kDevice;
  // Whether a checkpoint stores its elements. The others follow from those, or last only a step.
  bool is_saved = false;
  Storage storage = Storage::kShard;
  Peers peers = Peers::kShardGroup;
  // Where the memory report counts it, unless it is on the host.
  size_t MemoryUse::*reported_as = &MemoryUse::optimizer;

  bool is_public() const { return name.find('/') == std::string::npos; }
  // The type of its values for the caller and in a checkpoint, whatever its encoding.
  Dtype shown_dtype() const {
    return name == tensor::kWeights || storage == Storage::kScalar ? encoding.dtype : Dtype::kF32;
  }
};

class StateTable {
 public:
  // The flat buffers of the tensors that have one name.
  struct Column {
    // Of any parameter that has the tensor. Only the encoding's type differs between parameters.
    StateSpec spec;
    // For each bucket: the count and type of its buffer, which is empty if it needs none.
    std::vector<Buffer> shapes;
  };

  StateTable(const Config& config, const Layout& layout) : config_(config), layout_(layout) {}

  // All of a parameter's tensors. The first of them that is saved holds its values.
  std::vector<StateSpec> specs_of(size_t param) const;
  // What a rank allocates, by the tensors' names.
  std::map<std::string, Column> columns() const;

  // Adds an fp32 tensor to each parameter that the caller's own optimizer steps.
  void add(const std::string& name);

 private:
  const Config& config_;
  const Layout& layout_;
  std::vector<std::string> added_;
};

}  // namespace shardwise
