#include "sharding/weights/weights.hpp"

namespace shardwise {

Weights::Weights(EngineContext& context) : ctx_(context), callers_tensors_(ctx_.bucket_count()) {
  if (Communicator* together = ctx_.mesh.for_gathers())
    host_gathers_.emplace(ctx_.peers, *together);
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

std::vector<Collective> Weights::all_gathers(std::span<const UnitBucket> buckets, void* whole,
                                             const std::string& label) const {
  std::vector<Collective> calls;
  for (const UnitBucket& placed : buckets) {
    const Buffer own = shard(placed.bucket);
    if (own.count == 0) continue;
    calls.push_back({{Kind::kAllGather, own.dtype, Op::kSum, 0, own.count},
                     own.data,
                     element(whole, placed.offset, Dtype::kU8),
                     label});
  }
  return calls;
}

void Weights::gather(std::span<const UnitBucket> buckets, void* whole, const std::string& label,
                     Stream stream) {
  const std::vector<Collective> calls = all_gathers(buckets, whole, label);
  if (!calls.empty()) ctx_.mesh.shards().gather(calls, stream);
}

void Weights::gather_unit(size_t unit, void* whole) {
  const Stream stream = ctx_.gather_stream();
  std::vector<Collective> calls =
      all_gathers(ctx_.layout.units()[unit].buckets, whole, cat("the gather of unit ", unit));
  if (calls.empty()) return;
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

void Weights::adopt(size_t bucket, void* whole, Stream stream) {
  const Buffer values = ctx_.layout.buckets()[bucket].at(whole);
  ctx_.mesh.all().run(broadcast_in_place(values, 0, cat("the change of bucket ", bucket)), stream);
  const Buffer own = part_of(values, ctx_.mesh.shards().rank(), ctx_.mesh.shards().size());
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
    shards.run(all_gather_in_place(held(bucket), shards.rank(), shards.size(), label), stream);
  } else {
    shards.with_destinations(held(bucket), label, stream, write);
  }
  write_back(bucket, held(bucket), stream);
  return stream;
}

void Weights::finish_publishing(Stream stream) {
  if (gathers_in_background()) ctx_.mesh.hold_caller(stream);
}

void Weights::publish(size_t bucket, ConstBuffer values, Stream stream) {
  const Buffer own = shard(bucket);
  if (values.dtype == own.dtype) {
    ctx_.device().copy(own.data, values.data, own.bytes(), stream);
  } else {
    ctx_.kernels().convert(values, own, {}, stream);
  }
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
