#include "sharding/weights/write_monitor.hpp"

#include <utility>

#include "core/hash.hpp"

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
      own_(ctx_.device().allocate(kFaults * ctx_.bucket_count() * sizeof(uint64_t))),
      seals_(ctx_.device().allocate(ctx_.bucket_count() * sizeof(uint64_t))),
      totals_(ctx_.device().allocate(own_.bytes())),
      seen_(kFaults * ctx_.bucket_count()),
      lagged_(context, {totals_.data<uint64_t>(), seen_.size()}),
      guarded_(ctx_.bucket_count()) {
  if (ctx_.config.write_back) guard(tensor::kWeights);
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

void WriteMonitor::add_gathered(size_t bucket, const void* whole, Stream stream) {
  const Bucket& shape = ctx_.layout.buckets()[bucket];
  const Buffer shard = ctx_.state.shard(tensor::kWeights, bucket);
  const Communicator& shards = ctx_.mesh.shards();
  add(sum_of(kGatheredChanged, bucket), {whole, shape.count, shape.dtype}, 0, 1, stream);
  add(sum_of(kGatheredChanged, bucket), shard, shards.rank() * shard.bytes(),
      kMinusOne * shards.size(), stream);
}

// Up to stage 2 the weights are the program's to write, unless it has tensors of its own for them.
void WriteMonitor::guard_shards() {
  guards_shards_ = true;
  guard(tensor::kMaster);
  if (!ctx_.config.keeps_weights()) guard(tensor::kWeights);
}

void WriteMonitor::guard(const char* name) {
  if (ctx_.config.trusts_writes) return;
  for (size_t bucket = 0; bucket < guarded_.size(); ++bucket) {
    const Buffer held = ctx_.state.held(name, bucket);
    if (held.count > 0) guarded_[bucket].push_back({held});
  }
}

void WriteMonitor::seal(Stream stream) {
  for (size_t bucket = 0; bucket < guarded_.size(); ++bucket) {
    for (Guarded& each : guarded_[bucket]) {
      if (!each.is_sealed) add(seals_.data<uint64_t>() + bucket, each.buffer, 0, kMinusOne, stream);
      each.is_sealed = true;
    }
  }
}

void WriteMonitor::unseal(size_t bucket, Stream stream) {
  if (std::ranges::none_of(guarded_[bucket], &Guarded::is_sealed)) return;
  uint64_t* balance = seals_.data<uint64_t>() + bucket;
  for (Guarded& each : guarded_[bucket]) {
    if (std::exchange(each.is_sealed, false)) add(balance, each.buffer, 0, 1, stream);
  }
  ctx_.device().copy(sum_of(kSealBroken, bucket), balance, sizeof *balance, stream);
}

// On the engine's stream, the all-reduce runs beside the update that follows.
void WriteMonitor::compare(const std::string& label, Stream stream) {
  if (is_idle()) return ctx_.mesh.all().agree(label, stream);
  if (!lagged_.is_immediate(stream)) {
    ctx_.mesh.wait_for_caller(stream);
    stream = ctx_.mesh.stream();
  }
  ctx_.mesh.all().run({{Kind::kAllReduce, Dtype::kU64, Op::kSum, 0, seen_.size()},
                       own_.data(),
                       totals_.data(),
                       label},
                      stream);
  is_in_graph_ |= ctx_.device().capture_of(stream) != 0;
  if (ctx_.device().capture_of(stream) == 0) lagged_.record(stream);
}

std::optional<Error> WriteMonitor::find_due(Stream stream) {
  if (ctx_.device().capture_of(stream) != 0) return std::nullopt;
  const std::optional<size_t> due = lagged_.take_due(stream);
  if (!due || std::ranges::equal(lagged_[*due], seen_)) return std::nullopt;
  ctx_.mesh.synchronize(ctx_.mesh.stream());
  return find_now();
}

std::optional<Error> WriteMonitor::find_now() {
  const std::vector<uint64_t> before = seen_;
  if (is_in_graph_) {
    ctx_.device().copy_now(seen_.data(), totals_.data(), totals_.bytes());
  } else if (lagged_.recorded() > 0) {
    std::ranges::copy(lagged_[lagged_.recorded() - 1], seen_.begin());
  }
  lagged_.drop_all();
  const size_t moved = std::ranges::mismatch(before, seen_).in1 - before.begin();
  if (moved == seen_.size()) return std::nullopt;
  const auto fault = static_cast<Fault>(moved / ctx_.bucket_count());
  return Error(Status::kOrder, describe(fault, moved % ctx_.bucket_count()));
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
  return cat("the engine's memory for ", which, " was written to out of turn. Write to shards ",
             "only between sw_engine_clip and the update. With write_back, write to your own ",
             "tensors, or in a writable scope of sw_engine_gather_begin.");
}

}  // namespace shardwise
