// Spreads the vector loops over the thread pool, in the order of a host stream.
#include "kernels/host/host_kernels.hpp"

#include <atomic>
#include <cstring>
#include <utility>

#include "core/host/host_stream.hpp"

namespace shardwise::host {
namespace {

Ranges ranges_of(const PeerBuffers& buffers, size_t offset) {
  return {buffers.data, offset, buffers.dtype};
}

// Returns the sum of a piece of a reduction's sources with their addends, in this thread's scratch
// memory, which stays in the cache.
const void* decoded_sum(const PeerBuffers& sources, size_t offset, size_t count) {
  thread_local std::vector<float> scratch(kPieceSize);
  const Buffer result{scratch.data(), count, Dtype::kF32};
  Buffer sum;
  if (!sources.data.empty())
    sum = {element(sources.data[0], offset, result.dtype), count, result.dtype};
  for (size_t row = 0; row < sources.addends.rows; ++row) {
    EncodedBuffer addend = sources.addends.from(offset).row(row, count);
    addend.base = std::exchange(sum, result);
    decode(addend, result);
  }
  return sum.data;
}

void encode_unless(const bool* is_off, ConstBuffer from, const EncodedBuffer& to, Output output) {
  if (is_off == nullptr || !*is_off) return encode(from, to, output);
  std::memset(to.data, 0, to.stored().bytes());
}

// Encodes a piece of the weights while its update has them in the cache.
void encode_sent(const SentWeights& sent) {
  encode_unless(sent.is_off, sent.weights, sent.records, Output::kToCache);
  if (sent.has_base()) decode(sent.records, sent.weights);
}

class HostKernels final : public Kernels {
 public:
  explicit HostKernels(const std::shared_ptr<HostDevice>& device)
      : Kernels(device), pool_(device->pool()) {}

  size_t pieces_per_block() const override { return 1; }

  void convert(ConstBuffer from, Buffer to, ScaleAdd scale_add, Stream stream) override {
    for_each_part(to, stream, [=](size_t first, size_t count) {
      sum({{{&from.data, 1}, first, from.dtype},
           to.slice(first, count),
           scale_add,
           output_for(to.bytes())});
    });
  }

  void convert_each(std::span<const Conversion> conversions, Stream stream) override {
    for (const Conversion& c : conversions) convert(c.from, c.to, {1, c.accumulate}, stream);
  }

  void flatten(const TensorTable& from, Buffer flat, size_t alignment, ScaleAdd scale_add,
               Stream stream) override {
    for_each_piece(from, stream, [=](Piece piece, size_t /*index*/) {
      const ConstBuffer source = from.view().slice(piece);
      const Buffer into = flat.slice(from.view().flat_offset(piece), piece.count);
      sum({{{&source.data, 1}, 0, source.dtype}, into, scale_add, output_for(flat.bytes())});
      const size_t end = piece.first + piece.count;
      if (scale_add.accumulate || end < from.entries()[piece.entry].tensor.count) return;
      const Buffer padding = into.slice(piece.count, round_up(end, alignment) - end);
      std::memset(padding.data, 0, padding.bytes());
    });
  }

  void reduce(const Reduction& r, Stream stream) override {
    const NormKind kind = r.measure.kind();
    const bool fused = kind != NormKind::kOther;
    const Output output =
        fused ? output_for(std::max(r.into.bytes(), r.pass_bytes)) : Output::kToCache;
    for_each_piece(r.into, stream, [=](Piece piece, size_t index) {
      const Buffer into = r.into.view().slice(piece);
      const size_t offset = r.into.view().flat_offset(piece);
      const void* decoded = r.has_codec() ? decoded_sum(r.sources, offset, piece.count) : nullptr;
      if (r.records.count > 0) {
        return host::encode({decoded, piece.count, Dtype::kF32},
                            r.records.slice(offset, piece.count));
      }
      void* carry = r.carry != nullptr ? element(r.carry, offset, Dtype::kBF16) : nullptr;
      const double block =
          sum({.sources = r.has_codec() ? Ranges{{&decoded, 1}} : ranges_of(r.sources, offset),
               .into = into,
               .scale_add = r.scale_add,
               .output = output,
               .copies = ranges_of(r.copies, offset),
               .measure = fused ? kind : NormKind::kNone,
               .carry = carry});
      if (kind != NormKind::kNone) r.measure.norms[index] = fused ? block : norm(into, r.measure.p);
    });
  }

  void measure(const TensorTable& table, BlockNorms blocks, Stream stream) override {
    for_each_piece(table, stream, [=](Piece piece, size_t index) {
      blocks.norms[index] = norm(table.view().slice(piece), blocks.p);
    });
  }

  void fold(BlockNorms parts, size_t count, double* norm, Stream stream) override {
    submit(stream, [=] {
      double largest = 0;
      for (size_t i = 0; i < count; ++i) largest = max_or_nan(largest, parts.norms[i]);
      if (norm_is_largest(largest, parts.p)) {
        *norm = largest;
        return;
      }
      const double unit = norm_unit(largest, parts.p);
      double total = 0;
      for (size_t i = 0; i < count; ++i) total += power(parts.norms[i] / unit, parts.p);
      *norm = unit * root(total, parts.p);
    });
  }

  // A block is one piece here, so a tensor has no elements outside its blocks.
  void sum_powers(const NormParts* tensors, size_t count, double p, double* sums,
                  Stream stream) override {
    submit(stream, [=] {
      for (size_t i = 0; i < count; ++i) {
        sums[i] = 0;
        for (const double block : std::span(tensors[i].blocks, tensors[i].block_count)) {
          sums[i] = add_power(sums[i], block, p);
        }
      }
    });
  }

  void take_roots(const double* sums, size_t count, double p, double* norms,
                  Stream stream) override {
    submit(stream, [=] {
      for (size_t i = 0; i < count; ++i) norms[i] = norm_of_powers(sums[i], p);
    });
  }

  void compute_clip(const ClipInputs& clip_inputs, ClipResult* clip_result,
                    Stream stream) override {
    submit(stream, [=] { *clip_result = clip_inputs.compute_clip(); });
  }

  void clip(const TensorTable& table, const ClipResult* clip_result, Stream stream) override {
    for_each_piece(table, stream, [=](Piece piece, size_t /*index*/) {
      if (!clip_result->changes_gradients()) return;
      host::clip(table.view().slice(piece), clip_result->multiplier, clip_result->limit);
    });
  }

  void prepare(const Preparation& preparation, Stream stream) override {
    submit(stream, [=] {
      for (size_t param = 0; param < preparation.params; ++param) preparation.apply(param);
    });
  }

  void update(const Update& u, Stream stream) override {
    // The update walks several arrays of this size, which push its output out of the cache.
    const Output output =
        u.sent ? Output::kToCache : output_for(4 * std::max(u.params.bytes(), u.pass_bytes));
    for_each_piece(u.params, stream, [=](Piece piece, size_t /*index*/) {
      const TableView& params = u.params.view();
      const size_t offset = params.flat_offset(piece);
      const SentWeights sent = u.sent ? u.sent->slice(offset, piece.count) : SentWeights{};
      const bool is_sent_apart = u.sent && sent.weights.data != params.slice(piece).data;
      const ConstBuffer copy = is_sent_apart ? sent.weights : u.copies.view().slice(piece);
      const UpdateRange range{.params = params.slice(piece),
                              .grads = u.grads.view().slice(piece),
                              .moment1 = u.moment1.view().slice(piece),
                              .moment2 = u.moment2.view().slice(piece),
                              .coefficients = u.coefficients[params.entries[piece.entry].param],
                              .copies = copy.count > 0 ? Ranges{{&copy.data, 1}, 0, copy.dtype}
                                                       : ranges_of(u.flat_copies, offset),
                              .output = output,
                              .published = u.published.count > 0
                                               ? u.published.slice(offset, piece.count)
                                               : ConstBuffer{}};
      if (u.encoded) {
        host::update(range, u.encoded->from(offset), offset / kBlockSize);
      } else {
        host::update(range);
      }
      if (u.sent) encode_sent(sent);
    });
  }

  void reconcile(ConstBuffer weights, Buffer master, Stream stream) override {
    for_each_part(master, stream, [=](size_t first, size_t count) {
      host::reconcile(weights.slice(first, count), master.slice(first, count));
    });
  }

  void take_writes(const WrittenWeights& written, Stream stream) override {
    for_each_part(written.master, stream, [=](size_t first, size_t count) {
      host::take_writes(written.slice(first, count));
    });
  }

  void checksum(const Checksum& c, Stream stream) override {
    submit(stream, [=, pool = pool_] {
      if (c.expected != nullptr) std::atomic_ref(*c.total) -= *c.expected;
      for_each_range(*pool, c.count, sizeof(uint64_t), [&](size_t first, size_t count) {
        std::atomic_ref(*c.total) += c.factor * host::checksum(c, first, count);
      });
    });
  }

 private:
  void encode_blocks(ConstBuffer from, const EncodedBuffer& to, const bool* is_off,
                     Stream stream) override {
    const Output output = output_for(from.bytes());
    for_each_part(from, stream, [=](size_t first, size_t count) {
      encode_unless(is_off, from.slice(first, count), to.slice(first, count), output);
    });
  }

  void decode_blocks(const EncodedBuffer& from, Buffer to, Stream stream) override {
    const Output output = from.base.data == to.data ? Output::kToCache : output_for(to.bytes());
    for_each_part(to, stream, [=](size_t first, size_t count) {
      host::decode(from.slice(first, count), to.slice(first, count), output);
    });
  }

  size_t piece_size(size_t /*elements*/) const override { return kPieceSize; }

  // Calls body(first, count) over a buffer that has no table.
  template <class Body>
  void for_each_part(ConstBuffer whole, Stream stream, Body body) {
    submit(stream, [whole, pool = pool_, body = std::move(body)] {
      for_each_range(*pool, whole.count, size_of(whole.dtype), body);
    });
  }

  template <class Body>
  void for_each_piece(const TensorTable& table, Stream stream, Body body) {
    submit(stream, [table, pool = pool_, body = std::move(body)] {
      pool->for_each(table.view().pieces, table.bytes(),
                     [&](size_t index) { body(table.view().piece(index), index); });
    });
  }

  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace

void combine(ThreadPool& pool, const Combination& c) {
  const Output output = output_for(c.count * size_of(c.dtype));
  for_each_range(pool, c.count, size_of(c.dtype),
                 [&](size_t first, size_t count) { combine(c, first, count, output); });
}

std::shared_ptr<Kernels> make_kernels(const std::shared_ptr<HostDevice>& device) {
  return std::make_shared<HostKernels>(device);
}

}  // namespace shardwise::host
