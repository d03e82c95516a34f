#include "sharding/weights/weights.hpp"

namespace shardwise {

Weights::Weights(EngineContext& context) : ctx_(context), callers_tensors_(ctx_.bucket_count()) {
  if (Communicator* together = ctx_.mesh.for_gathers())
    host_gathers_.emplace(ctx_.peers, *together);
  records_ = ctx_.device().allocate(CompressionBuffers(ctx_.config, ctx_.layout).weight_records);
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    if (!ctx_.config.write_back && ctx_.layout.buckets()[bucket].role != Role::kBuffer) continue;
    std::vector<TableEntry> entries;
    for (const size_t param : ctx_.layout.buckets()[bucket].params) {
      const Placement& place = ctx_.layout.placement(param);
      const Param& given = ctx_.config.params[param];
      entries.push_back({{given.data, place.count, given.dtype()}, place.offset});
    }
    callers_tensors_[bucket] = ctx_.kernels().make_table(std::move(entries));
  }
}

void Weights::gather(size_t bucket, void* whole, Stream stream) {
  const Collective call = all_gather(shard(bucket), whole, cat("the gather of bucket ", bucket));
  if (call.count > 0) ctx_.mesh.shards().gather({&call, 1}, stream);
}

std::optional<SentWeights> Weights::encoding_of(size_t bucket, const bool* is_skipped) const {
  const Buffer own = shard(bucket);
  if (const Buffer records = ctx_.state.held(tensor::kEncodedDifferences, bucket);
      records.count > 0) {
    return SentWeights{
        .weights = sent(bucket),
        .records = {records.data, own.count, Encoding::of(ctx_.config.compress), own},
        .is_off = is_skipped};
  }
  const Buffer records = ctx_.state.held(tensor::kEncodedWeights, bucket);
  if (records.count == 0) return std::nullopt;
  return SentWeights{.weights = own,
                     .records = {records.data, own.count, Encoding::of(Codec::kInt8)}};
}

void Weights::encode(size_t bucket, const bool* is_skipped, Stream stream) {
  const std::optional<SentWeights> sent = encoding_of(bucket, is_skipped);
  if (!sent) return;
  ctx_.kernels().encode(sent->weights, sent->records, stream, sent->is_off);
  if (sent->has_base()) ctx_.kernels().decode(sent->records, sent->weights, stream);
}

// A rank decodes its own shard too, so that all compute with the same weights.
void Weights::gather_unit(size_t unit, void* whole) {
  const std::string label = cat("the gather of unit ", unit);
  std::vector<Collective> calls;
  std::vector<std::pair<EncodedBuffer, Buffer>> to_decode;
  std::byte* next = records_.data();
  for (const UnitBucket& placed : ctx_.layout.units()[unit].buckets) {
    const Buffer values =
        ctx_.layout.buckets()[placed.bucket].at(element(whole, placed.offset, Dtype::kU8));
    const Buffer own = ctx_.state.held(tensor::kEncodedWeights, placed.bucket);
    if (own.count > 0) {
      const EncodedBuffer records{next, values.count, Encoding::of(Codec::kInt8)};
      calls.push_back(all_gather(own, records.data, label));
      to_decode.emplace_back(records, values);
      next += aligned_bytes(records.stored());
    } else if (values.count > 0) {
      calls.push_back(all_gather(shard(placed.bucket), values.data, label));
    }
  }
  if (!calls.empty()) run_gathers(unit, std::move(calls));
  for (const auto& [records, values] : to_decode) {
    ctx_.kernels().decode(records, values, ctx_.gather_stream());
  }
}

void Weights::run_gathers(size_t unit, std::vector<Collective> calls) {
  const Stream stream = ctx_.gather_stream();
  if (ctx_.gathers_need_agreement) {
    ctx_.mesh.shards().gather(calls, stream);
  } else if (host_gathers_) {
    submit(stream, [gathers = &*host_gathers_, unit, calls = std::move(calls)] {
      gathers->gather(unit, calls);
    });
  } else {
    for (const Collective& call : calls) copy_mapped_shards(call, stream);
  }
}

// Each rank starts with its own shard, so that the ranks read from different peers at any time. On
// a GPU the copy engines do it, which leaves all SMs to the caller's kernels.
void Weights::copy_mapped_shards(const Collective& call, Stream stream) {
  const Communicator& shards = ctx_.mesh.shards();
  for (int step = 0; step < shards.size(); ++step) {
    const int owner = (shards.rank() + step) % shards.size();
    const ConstBuffer from{ctx_.peers.address(owner, call.send), call.count, call.dtype};
    const Buffer to{element(call.recv, owner * call.count, call.dtype), call.count, call.dtype};
    if (ctx_.device().has_host_memory()) {
      ctx_.kernels().convert(from, to, {}, stream);
    } else {
      ctx_.device().copy(to.data, from.data, to.bytes(), stream);
    }
  }
}

void Weights::note_agreement() {
  if (!host_gathers_ || !ctx_.peers.has_server()) return;
  submit(ctx_.gather_stream(), [gathers = &*host_gathers_] { gathers->begin_epoch(); });
}

void Weights::adopt(size_t bucket, void* whole, Stream stream,
                    const std::function<void(ConstBuffer)>& look) {
  const Buffer values = ctx_.layout.buckets()[bucket].at(whole);
  ctx_.mesh.all().run(broadcast_in_place(values, 0, cat("the change of bucket ", bucket)), stream);
  const Buffer own = part_of(values, ctx_.mesh.shards().rank(), ctx_.mesh.shards().size());
  look(own);
  ctx_.device().copy(shard(bucket).data, own.data, own.bytes(), stream);
  write_back(bucket, values, stream);
}

// Where the kernel cannot write to the peers itself, an all-gather must follow it. That goes on the
// engine's stream, and so runs beside the kernel of the next bucket.
bool Weights::gathers_in_background() const {
  const Communicator& shards = ctx_.mesh.shards();
  return ctx_.config.keeps_weights() && shards.size() > 1 && shards.has_local_windows();
}

Stream Weights::publish(size_t bucket, Stream stream, const Communicator::WindowUser& write) {
  const PeerBuffers no_peers{{}, held(bucket).dtype};
  // At stage 3 the peers come for the new values when they need them.
  if (!ctx_.config.keeps_weights()) {
    write(no_peers);
    return stream;
  }
  Communicator& shards = ctx_.mesh.shards();
  const std::string label = cat("the update of bucket ", bucket);
  if (gathers_in_background()) {
    write(no_peers);
    ctx_.mesh.wait_for_caller(stream);
    stream = ctx_.mesh.stream();
    shards.gather_in_place(held(bucket), label, stream);
  } else {
    shards.with_destinations(held(bucket), label, stream, write);
  }
  write_back(bucket, held(bucket), stream);
  return stream;
}

// The error of the codec stays in the difference between the master and the weights, and so goes
// with the next step's. The link works beside the kernel of the next bucket.
Stream Weights::publish_difference(size_t bucket, Stream stream) {
  ctx_.mesh.wait_for_caller(stream);
  stream = ctx_.mesh.stream();
  Communicator& shards = ctx_.mesh.shards();
  const Buffer whole = held(bucket);
  const EncodedBuffer all{records_.data(), whole.count, Encoding::of(ctx_.config.compress), whole};
  const Buffer own = ctx_.state.held(tensor::kEncodedDifferences, bucket);
  ctx_.device().copy(part_of(all.stored(), shards.rank(), shards.size()).data, own.data,
                     own.bytes(), stream);
  shards.gather_in_place(all.stored(), cat("the update of bucket ", bucket), stream);
  ctx_.kernels().decode(all, whole, stream);
  write_back(bucket, held(bucket), stream);
  return stream;
}

void Weights::finish_publishing(Stream stream) {
  if (gathers_in_background() || ctx_.config.sends_differences()) ctx_.mesh.hold_caller(stream);
}

void Weights::publish(size_t bucket, ConstBuffer values, Stream stream) {
  const Buffer own = shard(bucket);
  if (values.dtype == own.dtype) {
    ctx_.device().copy(own.data, values.data, own.bytes(), stream);
  } else {
    ctx_.kernels().convert(values, own, {}, stream);
  }
  ctx_.device().copy(sent(bucket).data, own.data, sent(bucket).bytes(), stream);
  publish(bucket, stream, [&](const PeerBuffers& peers) {
    for (void* peer : peers.data) ctx_.device().copy(peer, own.data, own.bytes(), stream);
  });
}

void Weights::sync_buffers(Stream stream) {
  const bool is_root = ctx_.mesh.rank() == 0;
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    const Buffer flat = ctx_.state.held(tensor::kFlatBuffers, bucket);
    if (flat.count == 0) continue;
    if (is_root) ctx_.kernels().flatten(callers_tensors_[bucket], flat, 1, {}, stream);
    ctx_.mesh.all().run(broadcast_in_place(flat, 0, "sw_engine_sync_buffers"), stream);
    if (!is_root) write_back(bucket, flat, stream);
  }
}

void Weights::read_back(size_t bucket, Stream stream) {
  if (!ctx_.config.write_back || held(bucket).count == 0) return;
  ctx_.kernels().flatten(callers_tensors_[bucket], held(bucket), 1, {}, stream);
}

void Weights::write_back(size_t bucket, Buffer from, Stream stream) {
  if (callers_tensors_[bucket].entries().empty()) return;
  ctx_.kernels().reduce({callers_tensors_[bucket], {{from.data}, from.dtype}}, stream);
}

}  // namespace shardwise
