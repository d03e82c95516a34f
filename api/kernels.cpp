// The C API for lists of tensors: flattening, norms, clipping and updates.
#include <cfloat>

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "bootstrap/launch_env.hpp"
#include "core/host/cores.hpp"
#include "kernels/buckets.hpp"
#include "kernels/tensor_list.hpp"

using namespace shardwise;

struct sw_context {
  std::shared_ptr<Kernels> kernels;
};

struct sw_tensor_list : TensorList {
  using TensorList::TensorList;
};

namespace {

std::vector<Buffer> to_buffers(const sw_tensor* tensors, size_t count, size_t stride) {
  return read_array(tensors, count, stride, "tensors", [](const sw_tensor& tensor) {
    return Buffer{tensor.data, tensor.count, to_dtype(tensor.dtype)};
  });
}

ScaleAdd to_scale_add(double scale, int accumulate) {
  require(std::abs(scale) <= FLT_MAX, "scale must be finite in fp32, but is ", scale);
  return {static_cast<float>(scale), accumulate != 0};
}

Encoding to_encoding(sw_codec codec) {
  const auto chosen = to_enum<Codec>(codec, SW_CODEC_FOURTH_ROOT, "sw_codec");
  require(chosen != Codec::kNone, "codec is SW_CODEC_NONE, which has no records");
  return Encoding::of(chosen);
}

// Checks the arguments of sw_encode or sw_decode, and returns the records.
EncodedBuffer to_records(const Device& device, ConstBuffer values, sw_codec codec,
                         const void* records, Stream stream) {
  require(is_trainable(values.dtype), "dtype must be f32, bf16 or f16, but is ",
          name_of(values.dtype));
  device.check(values, "values");
  const EncodedBuffer encoded{const_cast<void*>(records), values.count, to_encoding(codec)};
  device.check({records, encoded.stored().bytes() / sizeof(float), Dtype::kF32}, "records");
  require(!overlap(values, encoded.stored()), "values and records overlap");
  device.check(stream);
  return encoded;
}

}  // namespace

sw_status sw_context_create(const sw_context_options* options, sw_context** context) {
  return guarded([&] {
    sw_context*& result = cleared(context, "context");
    const sw_context_options o = with_defaults(options, SW_CONTEXT_OPTIONS_INIT, "options");
    require(o.threads >= 0 && o.threads <= kMaxThreads, "threads must be from 0 to ", kMaxThreads,
            ", but is ", o.threads);
    DeviceChoice choice = to_choice(o.device, o.device_index);
    choice.threads = static_cast<int>(o.threads);
    choice.local_size = bootstrap::LaunchEnv().local_size().value_or(1);
    result = new sw_context{open_kernels(choice)};
  });
}

void sw_context_destroy(sw_context* context) { delete context; }

sw_status sw_assign_buckets(const sw_tensor* tensors, size_t count, size_t stride, size_t max_bytes,
                            size_t* buckets, size_t* bucket_count) {
  return guarded([&] {
    if (count > 0) deref(buckets, "buckets");
    const std::vector<size_t> found = assign_buckets(to_buffers(tensors, count, stride), max_bytes);
    deref(bucket_count, "bucket_count") =
        found.empty() ? 0 : *std::max_element(found.begin(), found.end()) + 1;
    std::copy(found.begin(), found.end(), buckets);
  });
}

sw_status sw_encoded_bytes(sw_codec codec, size_t count, size_t* bytes) {
  return guarded(
      [&] { deref(bytes, "bytes") = to_encoding(codec).buffer_for(plus(count, 0)).bytes(); });
}

sw_status sw_encode(sw_context* context, const void* values, size_t count, sw_dtype dtype,
                    sw_codec codec, void* records, sw_stream stream) {
  return guarded([&] {
    Kernels& kernels = *deref(context, "context").kernels;
    const ConstBuffer from{values, count, to_dtype(dtype)};
    kernels.encode(from, to_records(kernels.device(), from, codec, records, {stream}), {stream});
  });
}

sw_status sw_decode(sw_context* context, void* values, size_t count, sw_dtype dtype, sw_codec codec,
                    const void* records, sw_stream stream) {
  return guarded([&] {
    Kernels& kernels = *deref(context, "context").kernels;
    const Buffer to{values, count, to_dtype(dtype)};
    kernels.decode(to_records(kernels.device(), to, codec, records, {stream}), to, {stream});
  });
}

sw_status sw_tensor_list_create(sw_context* context, const sw_tensor* tensors, size_t count,
                                size_t stride, size_t alignment, sw_tensor_list** list) {
  return guarded([&] {
    sw_tensor_list*& result = cleared(list, "list");
    result = new sw_tensor_list(deref(context, "context").kernels,
                                to_buffers(tensors, count, stride), alignment);
  });
}

void sw_tensor_list_destroy(sw_tensor_list* list) { delete list; }

sw_status sw_tensor_list_offset(const sw_tensor_list* list, size_t index, size_t* offset) {
  return guarded([&] { deref(offset, "offset") = deref(list, "list").offset(index); });
}

sw_status sw_flatten(sw_tensor_list* list, void* flat, sw_dtype flat_dtype, double scale,
                     int accumulate, sw_stream stream) {
  return guarded([&] {
    deref(list, "list")
        .flatten(flat, to_dtype(flat_dtype), to_scale_add(scale, accumulate), {stream});
  });
}

sw_status sw_unflatten(sw_tensor_list* list, const void* flat, sw_dtype flat_dtype, double scale,
                       int accumulate, sw_stream stream) {
  return guarded([&] {
    deref(list, "list")
        .unflatten(flat, to_dtype(flat_dtype), to_scale_add(scale, accumulate), {stream});
  });
}

sw_status sw_norm(sw_tensor_list* list, double p, double* norm, sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    TensorList& shard = deref(list, "list");
    if (!aligned(comm, "comm")) return shard.norm(p, norm, {stream});
    const Device& device = shard.kernels().device();
    require(device.index() == comm->device().index(), "the list is on ", device.name(),
            ", but the communicator is on ", comm->device().name());
    const auto gather = [&](double* norms) {
      const Buffer all{norms, static_cast<size_t>(comm->size()), Dtype::kF64};
      comm->run(all_gather_in_place(all, comm->rank(), comm->size(), cat("sw_norm(p = ", p, ")")),
                {stream});
    };
    shard.sharded_norm(p, norm, comm->rank(), comm->size(), gather, {stream});
  });
}

sw_status sw_clip_by_norm(sw_tensor_list* list, const double* norm, double max_norm,
                          sw_stream stream) {
  return guarded([&] {
    require(max_norm > 0, "max_norm must be above 0, but is ", max_norm);
    deref(list, "list").clip({.norm = norm, .clipping = {.max_norm = max_norm}}, {stream});
  });
}

sw_status sw_clip_by_value(sw_tensor_list* list, double max_value, sw_stream stream) {
  return guarded([&] {
    require(max_value > 0, "max_value must be above 0, but is ", max_value);
    deref(list, "list").clip({.clipping = {.max_value = max_value}}, {stream});
  });
}

sw_status sw_update(const sw_update_args* args, const sw_optimizer* optimizer,
                    const sw_clipping* clipping, sw_stream stream) {
  return guarded([&] {
    const sw_update_args a = checked(args, "args");
    TensorList& params = deref(a.params, "params");
    const UpdateLists lists{aligned(a.grads, "grads"), aligned(a.moment1, "moment1"),
                            aligned(a.moment2, "moment2"), aligned(a.copies, "copies"), a.steps};
    params.update(lists, to_optimizer(optimizer),
                  {.norm = a.norm, .loss_scale = a.loss_scale, .clipping = to_clipping(clipping)},
                  {stream});
  });
}
