// How a warp reads and writes the same piece of several flat buffers, perhaps on other GPUs.
#pragma once

#include "kernels/cuda/packs.cuh"

namespace shardwise::cuda {

// PeerBuffers as a kernel's argument.
class PeerBufferArray {
 public:
  explicit PeerBufferArray(const PeerBuffers& buffers)
      : count_(static_cast<int>(buffers.data.size())), dtype_(buffers.dtype) {
    require(count_ <= kMaxCount, "a kernel takes at most ", kMaxCount, " buffers");
    for (int k = 0; k < count_; ++k) {
      bases_[k] = buffers.data[k];
      all_aligned_ &= aligned(bases_[k]);
    }
  }

  SW_ELEMENT int count() const { return count_; }
  SW_ELEMENT Dtype dtype() const { return dtype_; }
  SW_ELEMENT Buffer slice(int k, size_t first, size_t count) const {
    return {element(bases_[k], first, dtype_), count, dtype_};
  }
  SW_ELEMENT bool aligned_at(size_t offset) const {
    return count_ == 0 || (all_aligned_ && offset * size_of(dtype_) % 16 == 0);
  }

 private:
  // The most buffers: one for each rank of the p2p transport.
  static constexpr int kMaxCount = 16;

  const void* bases_[kMaxCount] = {};
  int count_;
  Dtype dtype_;
  bool all_aligned_ = true;
};

// Stores a pack in every buffer, in the piece that starts at `offset`.
template <class Buffers, class At>
SW_ELEMENT void store_each(const Pack<At::kWidth>& pack, const Buffers& to, size_t offset, At at) {
  if (to.count() == 0) return;
  const Raw<At::kWidth> raw = encode(pack, to.dtype());
#pragma unroll 1
  for (int k = 0; k < to.count(); ++k) store(raw, to.slice(k, offset, 0).data, at);
}

// The packs of kBatch buffers, whose loads are in flight together.
template <int kBatch, int kWidth>
struct Batch {
  Raw<kWidth> raws[kBatch];
};

// Loads a batch, from buffer `first` on. Past the last buffer it gives zeros.
template <int kBatch, class Buffers, class At>
SW_ELEMENT Batch<kBatch, At::kWidth> fetch_batch(const Buffers& from, int first, size_t offset,
                                                 At at) {
  Batch<kBatch, At::kWidth> batch;
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const bool exists = first + k < from.count();
    batch.raws[k] = fetch(from.slice(exists ? first + k : 0, offset, 0), at, exists);
  }
  return batch;
}

// Combines the packs of all buffers in order, given the first batch of them.
template <int kBatch, class Buffers, class At>
SW_ELEMENT Pack<At::kWidth> combine_packs(Op op, Batch<kBatch, At::kWidth> batch,
                                          const Buffers& from, size_t offset, At at) {
  Pack<At::kWidth> total = {};
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k >= from.count()) break;
      const Pack<At::kWidth> values = decode(batch.raws[k]);
      for (int i = 0; i < At::kWidth; ++i) {
        total[i] = first + k == 0 ? values[i] : combine_elements(op, total[i], values[i]);
      }
    }
    first += kBatch;
    if (first >= from.count()) return total;
    batch = fetch_batch<kBatch>(from, first, offset, at);
  }
}

}  // namespace shardwise::cuda
