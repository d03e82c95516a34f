#include "sharding/weights/write_monitor.hpp"

#include <utility>

#include "core/hash.hpp"
#include "core/host/host_stream.hpp"

namespace shardwise {
namespace {

constexpr uint64_t kMinusOne = UINT64_MAX;

// The factors of `count` copies add up to zero. They are otherwise unrelated, so that one rank's
// difference does not cancel another's.
uint64_t factor_of_copy(int copy, int count) {
  const auto odd = [](int each) { return fingerprint(cat(each, " is a copy")) | 1; };
  if (copy > 0) return odd(copy);
  uint64_t factor = 0;
  for (int other = 1; other < count; ++other) factor -= odd(other);
  return factor;
}

}  // namespace

WriteMonitor::WriteMonitor(EngineContext& context)
    : ctx_(context),
      holders_(ctx_.config.keeps_weights() ? ctx_.mesh.all() : ctx_.mesh.replicas()),
      copy_factor_(factor_of_copy(holders_.rank(), holders_.size())),
      own_(allocate_sums(kFaults)),
      totals_(context, kFaults * ctx_.bucket_count()),
      of_shards_(allocate_sums(ctx_.config.compresses_weights ? 2 : 1)),
      of_wholes_(ctx_.device().allocate(of_shards_.bytes())),
      decoded_(ctx_.device().allocate(CompressionBuffers(ctx_.config, ctx_.layout).decoded_shard)),
      of_weights_(make_seals(kSealBroken)),
      of_grads_(make_seals(kGradsChanged)) {
  if (ctx_.config.write_back) guard(of_weights_, tensor::kWeights);
  if (ctx_.config.inference && !ctx_.config.keeps_weights()) {
    of_passes_.emplace(context, ctx_.bucket_count());
  }
}

Memory WriteMonitor::allocate_sums(size_t for_each_bucket) const {
  return ctx_.device().allocate(for_each_bucket * ctx_.bucket_count() * sizeof(uint64_t));
}

WriteMonitor::Seals WriteMonitor::make_seals(Fault fault) const {
  return {fault, std::vector<std::vector<Guarded>>(ctx_.bucket_count()), allocate_sums(1)};
}

void WriteMonitor::add(uint64_t* sum, ConstBuffer part, size_t offset, uint64_t factor,
                       Stream stream) {
  if (part.count == 0 || factor == 0) return;
  ctx_.kernels().checksum({.words = static_cast<const uint64_t*>(part.data),
                           .count = part.bytes() / sizeof(uint64_t),
                           .position = 1 + offset / sizeof(uint64_t),
                           .factor = factor,
                           .total = sum},
                          stream);
}

void WriteMonitor::add_bucket(size_t bucket, Stream stream) {
  add(sum_of(kCopiesDiffer, bucket), ctx_.state.held(tensor::kWeights, bucket), 0, copy_factor_,
      stream);
}

void WriteMonitor::add_param(size_t param, Stream stream) {
  const Placement& place = ctx_.layout.placement(param);
  const Fragment part =
      ctx_.config.keeps_weights() ? ctx_.layout.fragment(param, 0, 1) : ctx_.fragment(param);
  const Buffer held = ctx_.state.held(tensor::kWeights, place.bucket);
  if (held.count == 0) return;
  add(sum_of(kCopiesDiffer, place.bucket),
      held.slice(part.offset, round_up(part.count, Layout::kAlignment)), 0, copy_factor_, stream);
}

void WriteMonitor::announce(const BucketFilter& has_changed, Stream stream) {
  constexpr const char* kLabel = "the end of a change of the weights";
  Communicator& shards = ctx_.mesh.shards();
  if (ctx_.state.common_weights() != nullptr) return shards.run(barrier(kLabel), stream);
  // A fill is a launch, so one zeroes the sums of a run of buckets.
  for (size_t first = 0, end = 0; first < ctx_.bucket_count(); first = end + 1) {
    end = first;
    while (end < ctx_.bucket_count() && has_changed(end)) ++end;
    uint64_t* sums = of_shards_.data<uint64_t>();
    ctx_.device().zero(sums + first, (end - first) * sizeof *sums, stream);
    for (size_t bucket = first; bucket < end; ++bucket) {
      const Buffer shard = ctx_.state.shard(tensor::kWeights, bucket);
      add(sums + bucket, shard, shards.rank() * shard.bytes(), 1, stream);
      if (ctx_.layout.buckets()[bucket].is_gathered_encoded) add_decoded_shard(bucket, stream);
    }
  }
  shards.run({{Kind::kAllReduce, Dtype::kU64, Op::kSum, 0, of_shards_.bytes() / sizeof(uint64_t)},
              of_shards_.data(),
              of_wholes_.data(),
              kLabel},
             stream);
}

void WriteMonitor::add_decoded_shard(size_t bucket, Stream stream) {
  Buffer shard = ctx_.state.shard(tensor::kWeights, bucket);
  shard.data = decoded_.data();
  void* records = ctx_.state.held(tensor::kEncodedWeights, bucket).data;
  ctx_.kernels().decode({records, shard.count, Encoding::of(Codec::kInt8)}, shard, stream);
  uint64_t* sum = of_shards_.data<uint64_t>() + ctx_.bucket_count() + bucket;
  ctx_.device().zero(sum, sizeof *sum, stream);
  add(sum, shard, ctx_.mesh.shards().rank() * shard.bytes(), 1, stream);
}

void WriteMonitor::add_gathered(size_t bucket, const void* whole, bool is_in_pass, Stream stream) {
  const size_t bytes = ctx_.layout.buckets()[bucket].at(nullptr).bytes();
  if (bytes == 0) return;
  uint64_t* sum = is_in_pass && of_passes_ ? of_passes_->sums.data<uint64_t>() + bucket
                                           : sum_of(kGatheredChanged, bucket);
  if (const CommonWeights* common = ctx_.state.common_weights()) {
    return submit(stream, [=, this] {
      const PrivateView* view = common->view();
      if (view != nullptr && view->contains(whole) && !view->may_differ({whole, bytes})) return;
      add(sum, {whole, bytes}, 0, 1, {});
      add(sum, common->whole(bucket), 0, kMinusOne, {});
    });
  }
  const bool is_decoded = is_in_pass && ctx_.layout.buckets()[bucket].is_gathered_encoded;
  const size_t expected = (is_decoded ? ctx_.bucket_count() : 0) + bucket;
  ctx_.kernels().checksum({.words = static_cast<const uint64_t*>(whole),
                           .count = bytes / sizeof(uint64_t),
                           .total = sum,
                           .expected = of_wholes_.data<uint64_t>() + expected},
                          stream);
}

// Up to stage 2 the weights are the program's to write, unless it has tensors of its own for them.
void WriteMonitor::guard_shards() {
  guards_shards_ = true;
  guard(of_weights_, tensor::kMaster);
  if (!ctx_.config.keeps_weights()) guard(of_weights_, tensor::kWeights);
}

void WriteMonitor::guard_grads() {
  guards_grads_ = true;
  guard(of_grads_, tensor::kGrad);
  guard(of_grads_, tensor::kDeviceGrad);
}

void WriteMonitor::guard(Seals& seals, const char* name) const {
  if (ctx_.config.trusts_writes) return;
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    const Buffer held = ctx_.state.held(name, bucket);
    if (held.count > 0) seals.guarded[bucket].push_back({held});
  }
}

void WriteMonitor::seal(Stream stream) { seal(of_weights_, stream); }
void WriteMonitor::unseal(size_t bucket, Stream stream) { unseal(of_weights_, bucket, stream); }
void WriteMonitor::seal_grads(Stream stream) { seal(of_grads_, stream); }
void WriteMonitor::unseal_grads(Stream stream) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) unseal(of_grads_, bucket, stream);
}

void WriteMonitor::seal(Seals& seals, Stream stream) {
  for (size_t bucket = 0; bucket < ctx_.bucket_count(); ++bucket) {
    uint64_t* balance = seals.balances.data<uint64_t>() + bucket;
    for (Guarded& each : seals.guarded[bucket]) {
      if (!std::exchange(each.is_sealed, true)) add(balance, each.buffer, 0, kMinusOne, stream);
    }
  }
}

void WriteMonitor::unseal(Seals& seals, size_t bucket, Stream stream) {
  if (std::ranges::none_of(seals.guarded[bucket], &Guarded::is_sealed)) return;
  uint64_t* balance = seals.balances.data<uint64_t>() + bucket;
  for (Guarded& each : seals.guarded[bucket]) {
    if (std::exchange(each.is_sealed, false)) add(balance, each.buffer, 0, 1, stream);
  }
  ctx_.device().copy(sum_of(seals.fault, bucket), balance, sizeof *balance, stream);
}

void WriteMonitor::compare(const std::string& label, Stream stream) {
  if (is_idle()) return ctx_.mesh.all().agree(label, stream);
  ctx_.mesh.all().run({{Kind::kAllReduce, Dtype::kU64, Op::kSum, 0, totals_.seen.size()},
                       own_.data(),
                       totals_.sums.data(),
                       label},
                      stream);
  is_in_graph_ |= ctx_.device().capture_of(stream) != 0;
  if (ctx_.device().capture_of(stream) == 0) totals_.lagged.record(stream);
}

std::optional<Error> WriteMonitor::find_due(Stream stream) {
  if (ctx_.device().capture_of(stream) != 0) return std::nullopt;
  return find_due(totals_, stream);
}

// On a GPU a copy to the host is a launch, so there is about one for each pass.
std::optional<Error> WriteMonitor::find_own_due(Stream stream) {
  if (!of_passes_) return std::nullopt;
  const bool is_turn = ++releases_ % ctx_.layout.units().size() == 0;
  if (!is_turn && !of_passes_->lagged.is_immediate(stream)) return std::nullopt;
  of_passes_->lagged.record(stream);
  return find_due(*of_passes_, stream);
}

std::optional<Error> WriteMonitor::find_due(Watched& watched, Stream stream) {
  const std::optional<size_t> due = watched.lagged.take_due(stream);
  if (!due || std::ranges::equal(watched.lagged[*due], watched.seen)) return std::nullopt;
  ctx_.mesh.synchronize(stream);
  return find_now();
}

std::optional<size_t> WriteMonitor::look_at(Watched& watched, bool reads_device) {
  const std::vector<uint64_t> before = watched.seen;
  if (reads_device) {
    ctx_.device().copy_now(watched.seen.data(), watched.sums.data(), watched.sums.bytes());
  } else if (watched.lagged.recorded() > 0) {
    std::ranges::copy(watched.lagged[watched.lagged.recorded() - 1], watched.seen.begin());
  }
  watched.lagged.drop_all();
  const size_t moved = std::ranges::mismatch(before, watched.seen).in1 - before.begin();
  return moved < before.size() ? std::optional(moved) : std::nullopt;
}

std::optional<Error> WriteMonitor::find_now() {
  if (const std::optional<size_t> moved = look_at(totals_, is_in_graph_)) {
    const auto fault = static_cast<Fault>(*moved / ctx_.bucket_count());
    return Error(Status::kOrder, describe(fault, *moved % ctx_.bucket_count()));
  }
  const std::optional<size_t> bucket = of_passes_ ? look_at(*of_passes_, true) : std::nullopt;
  if (!bucket) return std::nullopt;
  return Error(Status::kOrder, describe(kGatheredChanged, *bucket));
}

std::string WriteMonitor::describe(Fault fault, size_t bucket) const {
  const std::vector<size_t>& params = ctx_.layout.buckets()[bucket].params;
  const auto name = [&](size_t param) { return cat("\"", ctx_.config.params[param].name, "\""); };
  const std::string which = params.size() == 1 ? cat("parameter ", name(params.front()))
                                               : cat("a parameter from ", name(params.front()),
                                                     " to ", name(params.back()));
  if (fault == kCopiesDiffer) {
    return cat("the ranks have written different values to ", which, ". Write the same bits on ",
               "all ranks, or write while the weights are gathered as writable, which gives all ",
               "ranks those of rank 0.");
  }
  if (fault == kGatheredChanged) {
    return cat(which, " was written to while it was gathered for reading, and at stage 3 that is ",
               "lost. Write to it outside any pass, while it is gathered as writable.");
  }
  if (fault == kGradsChanged) {
    return cat("the gradient of ", which, " was written to out of turn. Write to its shard only ",
               "after sw_engine_edit_grads, or between sw_engine_clip and the update.");
  }
  return cat("the engine's memory for ", which, " was written to out of turn. Write to shards ",
             "only between sw_engine_clip and the update. With write_back, write to your own ",
             "tensors, or in a writable scope of sw_engine_gather_begin.");
}

}  // namespace shardwise
