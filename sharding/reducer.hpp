// The first pass: collects gradients into buckets and, on a stream of its own, sums each full
// bucket over the ranks into this rank's fp32 shard, measuring the norm as it goes.
#pragma once

#include "sharding/gradient_buffers.hpp"
#include "sharding/mesh.hpp"

namespace shardwise {

class Reducer {
 public:
  // Collective.
  Reducer(const Config& config, const Layout& layout, const Mesh& mesh);

  struct Destination {
    Buffer buffer;
    // Whether it holds an earlier contribution. If not, its contents are undefined.
    bool add;
  };
  Destination destination(size_t param, Stream stream);
  bool is_ready(size_t param) const { return ready_[param]; }
  void mark_ready(size_t param, Stream stream);
  void end_pass(Stream stream);
  // The next pass starts a new sum.
  void forget();

  // Reductions run here, in one order on all ranks.
  Stream stream() const { return {stream_.get()}; }
  // The sum over ranks and passes, for this rank's shard of a bucket.
  Buffer shard(size_t bucket) const { return shards_[bucket]; }
  // Stores the norm of this rank's slices of that sum.
  void measure(double* norm, Stream stream);
  // 1 for each parameter that has had a gradient on this rank, else 0.
  const std::vector<double>& uses() const { return uses_; }
  size_t bytes() const { return buffers_.bytes() + shards_.bytes(); }

 private:
  struct Slice {
    TensorTable table;
    size_t first_block;
  };

  // Our stream waits for the work now on the caller's.
  void follow(Stream caller) { order(*handoff_, caller, stream()); }
  void reduce(size_t bucket);

  const Layout& layout_;
  const Mesh& mesh_;
  double norm_type_;
  GradientBuffers buffers_;
  Arena shards_;
  std::vector<Slice> slices_;
  size_t blocks_ = 0;
  Memory block_norms_;

  std::vector<bool> ready_;
  std::vector<bool> written_;
  std::vector<size_t> ready_counts_;
  size_t next_ = 0;
  bool accumulate_ = false;
  std::vector<double> uses_;

  std::unique_ptr<Event> handoff_;
  Owner stream_;
};

}  // namespace shardwise
