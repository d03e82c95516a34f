#include "sharding/grads/shards.hpp"

namespace shardwise {

GradShards::GradShards(EngineContext& context, IdlePages& pages)
    : ctx_(context),
      tensor_(ctx_.config.move_params_to_cpu && !ctx_.config.move_grads_to_cpu ? tensor::kDeviceGrad
                                                                               : tensor::kGrad),
      bytes_on_machine_(ctx_.state.allocation(tensor_).bytes() * ctx_.mesh.all().local_size()),
      pages_(pages),
      idle_(context, pages, ctx_.state.allocation(tensor_)),
      transit_(shared(ctx_.mesh.replicas()), {{.count = transit_bytes(ctx_.config, ctx_.layout)}}),
      started_(ctx_.bucket_count()),
      carried_(ctx_.bucket_count()),
      edited_(ctx_.bucket_count()) {
  const Communicator& all = ctx_.mesh.all();
  Kernels& kernels = ctx_.kernels();
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    const std::vector<Fragment> own = ctx_.layout.fragments(bucket, all.rank(), all.size());
    slices_.push_back(table_of(kernels, own, own_slice(on_device(bucket))));
    kept_slices_.push_back(ctx_.config.move_grads_to_cpu
                               ? table_of(kernels, own, own_slice(shard(bucket)))
                               : slices_.back());
    first_blocks_.push_back(first_blocks_.back() + kernels.block_count(slices_.back()));
  }
  norms_ = ctx_.device().allocate(first_blocks_.back() * sizeof(double));

  if (ctx_.config.compresses_for_replicas) {
    sum_records_ = ctx_.device().allocate(CompressionBuffers(ctx_.config, ctx_.layout).sum_records);
    const Communicator& shards = ctx_.mesh.shards();
    for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
      whole_shards_.push_back(table_of(
          kernels, ctx_.layout.fragments(bucket, shards.rank(), shards.size()), on_device(bucket)));
    }
  }

  std::vector<NormParts> parts(ctx_.layout.param_count());
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    const TensorTable& table = kept_slices_[bucket];
    for (size_t entry = 0; entry < table.entries().size(); ++entry) {
      parts[table.entries()[entry].param] = kernels.norm_parts(table, entry, norms(bucket));
    }
  }
  for (size_t param = 0; param < parts.size(); ++param) {
    parts[param] = parts[ctx_.config.owner(param)];
  }
  param_norms_.emplace(ctx_, parts);
}

Buffer GradShards::on_device(size_t bucket) const {
  Buffer sum = shard(bucket);
  if (ctx_.config.move_grads_to_cpu) sum.data = transit_[0].data;
  return sum;
}

Buffer GradShards::own_slice(Buffer sum) const {
  return part_of(sum, ctx_.mesh.replicas().rank(), ctx_.mesh.replicas().size());
}

void GradShards::add(size_t bucket, Buffer whole, const std::string& label) {
  const Stream stream = ctx_.mesh.stream();
  const Buffer sum = on_device(bucket);
  const bool accumulate = started_[bucket];
  if (accumulate) copy_across(bucket, added_part(sum), added_part(shard(bucket)));
  Reduction reduction{.into = slices_[bucket],
                      .sources = {},
                      .scale_add = {.accumulate = accumulate},
                      .measure = {ctx_.config.norm_type, norms(bucket)},
                      .pass_bytes = bytes_on_machine(),
                      .carry = accumulate ? carry_for(bucket) : nullptr};
  ctx_.mesh.all().with_sources(whole, label, stream, [&](const PeerBuffers& sources) {
    pages_.take(sum, stream);  // Only now has every rank given back what it will.
    reduction.sources = in_rank_order(sources);
    if (ctx_.config.compresses_for_replicas) return;
    ctx_.mesh.replicas().with_destinations(sum, label, stream, [&](const PeerBuffers& copies) {
      reduction.copies = copies;
      ctx_.kernels().reduce(reduction, stream);
    });
  });
  if (ctx_.config.compresses_for_replicas) add_with_encoded_replicas(bucket, reduction, label);
  copy_across(bucket, shard(bucket), sum);
  started_[bucket] = true;
  edited_[bucket] = false;
}

// Between machines a window's sources are local memory that outlasts the window. Only this pass's
// sum is encoded, so the errors of earlier passes are not encoded again. Every replica decodes
// every slice, its own too, so all end with the same bits.
void GradShards::add_with_encoded_replicas(size_t bucket, Reduction reduction,
                                           const std::string& label) {
  const Stream stream = ctx_.mesh.stream();
  Communicator& replicas = ctx_.mesh.replicas();
  const EncodedBuffer all{sum_records_.data(), ctx_.layout.shard_length(bucket),
                          Encoding::of(ctx_.config.codec_for_replicas())};
  const size_t count = all.count / replicas.size();
  ctx_.kernels().reduce({.into = slices_[bucket],
                         .sources = reduction.sources,
                         .records = all.slice(replicas.rank() * count, count)},
                        stream);
  replicas.gather_in_place(all.stored(), label, stream);

  const BlockNorms blocks = std::exchange(reduction.measure, {});
  reduction.into = whole_shards_[bucket];
  reduction.sources = {.addends = {.data = sum_records_.data(), .rows = 1, .codec = all.codec()}};
  ctx_.kernels().reduce(reduction, stream);
  ctx_.kernels().measure(slices_[bucket], blocks, stream);
}

// A step's first pass never leaves a carry, so a result does not depend on whether an earlier step
// has allocated them.
void* GradShards::carry_for(size_t bucket) {
  if (shard(bucket).dtype == Dtype::kF32) return nullptr;
  if (carries_.bytes() == 0) {
    std::vector<Buffer> shapes(ctx_.bucket_count());
    for (size_t each = 0; each < shapes.size(); ++each) {
      if (shard(each).dtype == Dtype::kBF16) shapes[each] = added_part(shard(each));
    }
    const bool is_offloaded = ctx_.config.move_grads_to_cpu;
    carries_ = Arena(is_offloaded ? local(ctx_.device(), true) : ctx_.transient.source(), shapes);
  }
  const Buffer carry = carries_[bucket];
  if (!carried_[bucket]) ctx_.device().zero(carry.data, carry.bytes(), ctx_.mesh.stream());
  carried_[bucket] = true;
  return carry.data;
}

// With hybrid sharding a window lists the ranks by their slices.
PeerBuffers GradShards::in_rank_order(const PeerBuffers& sources) const {
  PeerBuffers ordered = sources;
  if (std::ssize(sources.data) != ctx_.layout.ranks()) return ordered;
  for (int rank = 0; rank < ctx_.layout.ranks(); ++rank) {
    ordered.data[rank] = sources.data[ctx_.mesh.slice_of(rank)];
  }
  return ordered;
}

void GradShards::copy_across(size_t bucket, Buffer to, Buffer from) {
  if (!ctx_.config.move_grads_to_cpu) return;
  ctx_.profiler.measure(Activity::kOffload, bucket, to.bytes(), ctx_.mesh.stream(), [&] {
    ctx_.device().copy(to.data, from.data, to.bytes(), ctx_.mesh.stream());
  });
}

void GradShards::end_pass() {
  const Stream stream = ctx_.mesh.stream();
  for (size_t bucket = 0; bucket < started_.size(); ++bucket) {
    if (started_[bucket]) continue;
    started_[bucket] = true;
    pages_.take(shard(bucket), stream);
    ctx_.device().zero(norms(bucket), (norms(bucket + 1) - norms(bucket)) * sizeof(double), stream);
    ctx_.device().zero(shard(bucket).data, shard(bucket).bytes(), stream);
  }
  measure_edited(stream);
  param_norms_->update(stream);
  idle_.note_new_sums();
  is_freed_ = false;
}

void GradShards::begin_edit() {
  started_.assign(started_.size(), true);
  carried_.assign(carried_.size(), false);
  edited_.assign(edited_.size(), true);
  idle_.note_new_sums();
}

void GradShards::free() {
  if (!std::exchange(is_freed_, true)) idle_.note_done();
}

void GradShards::expect_not_freed(const char* call) const {
  if (!is_freed_) return;
  out_of_order(call, "sw_engine_free_grads has freed the sums, and no pass has reduced since");
}

void GradShards::measure_edited(Stream stream) {
  for (size_t bucket = 0; bucket < edited_.size(); ++bucket) {
    if (!edited_[bucket]) continue;
    edited_[bucket] = false;
    ctx_.kernels().measure(kept_slices_[bucket], {ctx_.config.norm_type, norms(bucket)}, stream);
  }
}

void GradShards::measure(double* norm, Stream stream) {
  if (std::ranges::count(edited_, true) > 0) {
    measure_edited(stream);
    param_norms_->update(stream);
  }
  ctx_.kernels().fold({ctx_.config.norm_type, norms(0)}, first_blocks_.back(), norm, stream);
}

}  // namespace shardwise
