// Checks the arguments of the calls on a list of tensors, and launches their kernels.
#include "kernels/tensor_list.hpp"

#include "core/hash.hpp"

namespace shardwise {
namespace {

constexpr unsigned bit(Dtype dtype) { return 1U << static_cast<unsigned>(dtype); }
constexpr unsigned kTrainable = bit(Dtype::kF32) | bit(Dtype::kF16) | bit(Dtype::kBF16);

// Throws if two tensors overlap. The same tensor twice, as with tied weights, would be counted
// twice and written in a race.
void check_disjoint(std::span<const Buffer> tensors) {
  std::vector<size_t> order;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].count > 0) order.push_back(i);
  }
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return std::less<>()(tensors[a].data, tensors[b].data);
  });
  for (size_t i = 1; i < order.size(); ++i) {
    require(!overlap(tensors[order[i - 1]], tensors[order[i]]), "tensors ", order[i - 1], " and ",
            order[i], " overlap; list shared memory once");
  }
}

}  // namespace

TensorList::TensorList(std::shared_ptr<Kernels> kernels, std::span<const Buffer> tensors,
                       size_t alignment)
    : kernels_(std::move(kernels)), alignment_(alignment), scratch_(std::make_shared<Scratch>()) {
  Device& device = kernels_->device();
  for (const Buffer& tensor : tensors) dtypes_ |= bit(tensor.dtype);
  if (alignment_ == 0) alignment_ = (dtypes_ & bit(Dtype::kU8)) != 0 ? 16 : 8;
  require(alignment_ <= (1U << 20), "an alignment of ", alignment_, " is past the limit of 2^20");

  std::vector<TableEntry> entries;
  std::string counts;
  for (const Buffer& tensor : tensors) {
    device.check(tensor, cat("tensor ", entries.size()));
    entries.push_back({.tensor = tensor, .offset = flat_count_, .param = entries.size()});
    flat_count_ = plus(flat_count_, round_up(tensor.count, alignment_));
    counts += cat(tensor.count, ",");
  }
  check_disjoint(tensors);
  shape_ = fingerprint(counts);

  table_ = kernels_->make_table(std::move(entries));
  scratch_->scalars = device.allocate(sizeof(Scalars));
  scratch_->block_norms = device.allocate(kernels_->block_count(table_) * sizeof(double));
  scratch_->coefficients = device.allocate(tensors.size() * sizeof(Coefficients));
}

size_t TensorList::offset(size_t index) const {
  const auto entries = table_.entries();
  require(index <= entries.size(), "there is no tensor ", index, " in a list of ", entries.size());
  return index < entries.size() ? entries[index].offset : flat_count_;
}

void TensorList::flatten(void* flat, Dtype dtype, ScaleAdd scale_add, Stream stream) {
  const Buffer buffer{flat, flat_count_, dtype};
  check_flat(buffer, scale_add, stream);
  kernels_->flatten(table_, buffer, alignment_, scale_add, stream);
}

void TensorList::unflatten(const void* flat, Dtype dtype, ScaleAdd scale_add, Stream stream) {
  check_flat({flat, flat_count_, dtype}, scale_add, stream);
  kernels_->reduce(
      {.into = table_, .sources = {{const_cast<void*>(flat)}, dtype}, .scale_add = scale_add},
      stream);
}

void TensorList::norm(double p, double* norm, Stream stream) {
  check_trainable("the list");
  check_norm_type(p);
  kernels_->device().check({norm, 1, Dtype::kF64}, "norm");
  kernels_->device().check(stream);
  const BlockNorms blocks{p, scratch_->block_norms.data<double>()};
  kernels_->measure(table_, blocks, stream);
  kernels_->fold(blocks, kernels_->block_count(table_), norm, stream);
  kernels_->device().keep(scratch_, stream);
}

void TensorList::clip(const ClipInputs& clip_inputs, Stream stream) {
  check_trainable("the list");
  kernels_->clip(table_, compute_clip(clip_inputs, stream), stream);
  kernels_->device().keep(scratch_, stream);
}

void TensorList::update(const UpdateLists& lists, const Optimizer& optimizer,
                        const ClipInputs& clip_inputs, Stream stream) {
  optimizer.validate();
  require(optimizer.algorithm != Algorithm::kExternal,
          "SW_EXTERNAL is only for an engine's groups");
  check_trainable("params");
  Update update{table_, {}, {}, {}, scratch_->coefficients.data<Coefficients>()};
  std::vector<const TensorList*> used = {this};
  const auto add_list = [&](const TensorList* list, const char* role, bool is_moment) {
    check_like_params(list, role, is_moment);
    require(std::count(used.begin(), used.end(), list) == 0, role,
            " is a list that the update already uses for something else");
    used.push_back(list);
    return list->table_;
  };
  update.grads = add_list(lists.grads, "grads", false);
  if (optimizer.moments() >= 1) update.moment1 = add_list(lists.moment1, "moment1", true);
  if (optimizer.moments() >= 2) update.moment2 = add_list(lists.moment2, "moment2", true);
  if (lists.copies != nullptr) update.copies = add_list(lists.copies, "copies", false);
  const size_t tensors = table_.entries().size();
  kernels_->device().check({lists.steps, tensors, Dtype::kI64}, "steps");

  const ClipResult* clip_result = compute_clip(clip_inputs, stream);
  Optimizer* settings = &scratch_->scalars.data<Scalars>()->optimizer;
  kernels_->device().upload(settings, std::as_bytes(std::span(&optimizer, 1)), stream);
  kernels_->prepare({.params = tensors,
                     .clip_result = clip_result,
                     .groups = settings,
                     .steps = lists.steps,
                     .coefficients = scratch_->coefficients.data<Coefficients>()},
                    stream);
  kernels_->update(update, stream);
  kernels_->device().keep(scratch_, stream);
}

void TensorList::sharded_norm(double p, double* norm, int rank, int ranks,
                              const GatherNorms& gather, Stream stream) {
  Device& device = kernels_->device();
  device.check({norm, 1, Dtype::kF64}, "norm");
  // An array that is too small is not freed, since queued work may use it.
  std::vector<Memory>& arrays = scratch_->rank_norms;
  if (arrays.empty() || arrays.back().bytes() < ranks * sizeof(double)) {
    arrays.push_back(device.allocate(ranks * sizeof(double)));
  }
  auto* norms = arrays.back().data<double>();
  this->norm(p, norms + rank, stream);
  gather(norms);
  kernels_->fold({p, norms}, ranks, norm, stream);
  device.keep(scratch_, stream);
}

void TensorList::check_flat(ConstBuffer flat, ScaleAdd scale_add, Stream stream) const {
  kernels_->device().check(flat, "flat");
  kernels_->device().check(stream);
  const bool only_copies =
      (dtypes_ & ~bit(flat.dtype)) == 0 && scale_add.is_copy(flat.dtype, flat.dtype);
  require(only_copies || ((dtypes_ | bit(flat.dtype)) & ~kTrainable) == 0,
          "only f32, bf16 and f16 can be cast, scaled or accumulated");
}

void TensorList::check_trainable(const char* role) const {
  require((dtypes_ & ~kTrainable) == 0, role, " has a tensor that is not f32, bf16 or f16");
}

void TensorList::check_like_params(const TensorList* other, const char* role,
                                   bool is_moment) const {
  require(other != nullptr, role, " is NULL, but this optimizer needs it");
  require(other->kernels_ == kernels_, role, " and params are of different contexts");
  other->check_trainable(role);
  require(!is_moment || (other->dtypes_ & ~bit(Dtype::kF32)) == 0, role, " must be f32");
  if (other->shape_ == shape_) return;
  const auto ours = table_.entries();
  const auto theirs = other->table_.entries();
  require(theirs.size() == ours.size(), role, " has ", theirs.size(), " tensors, but params has ",
          ours.size());
  for (size_t i = 0; i < ours.size(); ++i) {
    require(theirs[i].tensor.count == ours[i].tensor.count, "tensor ", i, " has ",
            theirs[i].tensor.count, " elements in ", role, ", but ", ours[i].tensor.count,
            " in params");
  }
}

const ClipResult* TensorList::compute_clip(const ClipInputs& clip_inputs, Stream stream) {
  const Device& device = kernels_->device();
  clip_inputs.clipping.validate();
  const bool has_norm = clip_inputs.norm != nullptr || clip_inputs.clipping.max_norm > 0;
  device.check({clip_inputs.norm, has_norm ? 1U : 0U, Dtype::kF64}, "norm");
  device.check({clip_inputs.loss_scale, clip_inputs.loss_scale ? 1U : 0U, Dtype::kF32},
               "loss_scale");
  device.check(stream);
  ClipResult* clip_result = &scratch_->scalars.data<Scalars>()->clip_result;
  kernels_->compute_clip(clip_inputs, clip_result, stream);
  return clip_result;
}

}  // namespace shardwise
