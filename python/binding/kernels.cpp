// Tensor lists and their kernels.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

struct Context : Handle<sw_context> {
  Place place;
};

struct TensorList : Handle<sw_tensor_list> {
  // Begins a call on the list, and keeps the list's arrays until a host stream has run it.
  StreamUse use_on(const AnyStream& stream) const {
    const StreamUse result(place, stream);
    for (const Buffer& buffer : buffers) result.keep(buffer);
    return result;
  }
  size_t offset(size_t index) const {
    size_t result = 0;
    check(sw_tensor_list_offset(shared().get(), index, &result));
    return result;
  }

  Place place;
  std::vector<Buffer> buffers;
};

void create_context(Context* self, const std::string& device, std::optional<int64_t> threads) {
  const Place place = Place::parse(device);
  const sw_context_options options{sizeof options, place.device, place.index, threads.value_or(0)};
  sw_context* raw = nullptr;
  check(sw_context_create(&options, &raw));
  new (self) Context{{raw, sw_context_destroy}, place};
}

void create_list(TensorList* self, Context& context, const std::vector<Array>& arrays,
                 size_t alignment) {
  std::vector<Buffer> buffers;
  std::vector<sw_tensor> tensors;
  for (const Array& array : arrays) {
    const Buffer& b = buffers.emplace_back(array, "an array of the list", Access::kWrite);
    tensors.push_back({b.on(context.place).of_known_type().data, b.count, b.dtype, 0});
  }
  sw_tensor_list* raw = nullptr;
  context.call(sw_tensor_list_create, tensors.data(), tensors.size(), sizeof(sw_tensor), alignment,
               &raw);
  new (self) TensorList{{raw, sw_tensor_list_destroy}, context.place, std::move(buffers)};
}

template <Access kAccess, auto kFunction>
void convert(TensorList& list, const Array& flat, double scale, bool accumulate,
             const AnyStream& stream) {
  const StreamUse work = list.use_on(stream);
  const Buffer b = work.take(flat, "flat", kAccess);
  b.of_known_type().of(b.dtype, list.offset(list.buffers.size()));
  list.call(kFunction, b.data, b.dtype, scale, accumulate, work.stream());
}

void norm(TensorList& list, const Array& out, double p, Communicator* comm,
          const AnyStream& stream) {
  const StreamUse work = list.use_on(stream);
  const Buffer result = work.write(out, "out").of(SW_F64, 1);
  const CommUse use(comm);
  list.call(sw_norm, p, static_cast<double*>(result.data), use.get(), work.stream());
}

void clip_by_norm(TensorList& list, const Array& total, double max_norm, const AnyStream& stream) {
  const StreamUse work = list.use_on(stream);
  const Buffer buffer = work.read(total, "norm").of(SW_F64, 1);
  list.call(sw_clip_by_norm, static_cast<const double*>(buffer.data), max_norm, work.stream());
}

void clip_by_value(TensorList& list, double max_value, const AnyStream& stream) {
  list.call(sw_clip_by_value, max_value, list.use_on(stream).stream());
}

void update(TensorList& params, TensorList& grads, const sw_optimizer& optimizer,
            const Array& steps, TensorList* moment1, TensorList* moment2, TensorList* copies,
            const std::optional<Array>& norm, const std::optional<Array>& loss_scale,
            std::optional<double> max_norm, std::optional<double> max_value,
            const AnyStream& stream) {
  const StreamUse work = params.use_on(stream);
  const auto raw = [&](const TensorList* list) -> sw_tensor_list* {
    if (list == nullptr) return nullptr;
    list->use_on(stream);  // A host stream keeps this list's arrays too.
    return list->shared().get();
  };
  const Buffer counts = work.write(steps, "steps").of(SW_I64, params.buffers.size());
  const Buffer total = work.read(norm, "norm").of(SW_F64, 1);
  const Buffer scale = work.read(loss_scale, "loss_scale").of(SW_F32, 1);
  const sw_update_args args{sizeof args,
                            raw(&params),
                            raw(&grads),
                            raw(moment1),
                            raw(moment2),
                            raw(copies),
                            static_cast<int64_t*>(counts.data),
                            static_cast<const double*>(total.data),
                            static_cast<const float*>(scale.data)};
  const sw_clipping clipping = to_clipping(max_norm, max_value);
  params.call(
      [&](sw_tensor_list*) { return sw_update(&args, &optimizer, &clipping, work.stream()); });
}

std::vector<size_t> assign_buckets(const std::vector<Array>& arrays, size_t max_bytes) {
  std::vector<sw_tensor> tensors;
  for (const Array& array : arrays) {
    const Buffer buffer(array, "an array", Access::kRead);
    tensors.push_back({nullptr, buffer.of_known_type().count, buffer.dtype, 0});
  }
  std::vector<size_t> buckets(tensors.size());
  size_t count = 0;
  check(sw_assign_buckets(tensors.data(), tensors.size(), sizeof(sw_tensor), max_bytes,
                          buckets.data(), &count));
  return buckets;
}

void bind_list(nb::module_& module) {
  const auto stream = "stream"_a = nb::none();
  nb::class_<TensorList> type(module, "TensorList", R"(
A table of your arrays, which is built once so that each kernel can work on all of them together.

The kernels compute in float32, on any mix of float32, bfloat16 and float16. A scalar such as a norm
is an array of one element, so that it can stay on a GPU.

Args:
    context: The device that the arrays are on.
    arrays: Writable arrays that do not overlap. The list keeps them alive.
    alignment: In a flat buffer, each array starts at a multiple of this many elements. 1 packs
        them, and 0 puts each on a boundary of 16 bytes.)");
  type.def("__init__", create_list, "context"_a, "arrays"_a, nb::kw_only(), "alignment"_a = 0);
  type.def("offset", &TensorList::offset, "index"_a, R"(
Tells where one of the arrays starts in a flat buffer.

Args:
    index: The array's position in the list.

Returns:
    The offset, in elements.)");
  type.def_prop_ro(
      "flat_size", [](const TensorList& list) { return list.offset(list.buffers.size()); },
      "The number of elements in a flat buffer, with its padding.");
  type.def("flatten", convert<Access::kWrite, sw_flatten>, "flat"_a, nb::kw_only(), "scale"_a = 1.0,
           "accumulate"_a = false, stream, R"(
Copies the arrays into one flat buffer, with zeros between them. Floats are cast and scaled.

Args:
    flat: The buffer, of `flat_size` elements.
    scale: The factor for each value.
    accumulate: Adds to the buffer, in place of overwriting it.
    stream: The stream that orders the work.)");
  type.def("unflatten", convert<Access::kRead, sw_unflatten>, "flat"_a, nb::kw_only(),
           "scale"_a = 1.0, "accumulate"_a = false, stream, R"(
Copies a flat buffer into the arrays. Floats are cast and scaled.

Args:
    flat: The buffer, of `flat_size` elements.
    scale: The factor for each value.
    accumulate: Adds to the arrays, in place of overwriting them.
    stream: The stream that orders the work.)");
  type.def("norm", norm, "out"_a, nb::kw_only(), "p"_a = 2.0, "comm"_a = nb::none(), stream, R"(
Computes the norm of all the elements together. With `comm`, every rank must call it.

Args:
    out: An array of one float64, which gets the norm.
    p: The order of the norm, which is above 0 or `math.inf`.
    comm: The ranks whose lists are the shards of one gradient. Each gets the norm of the whole.
    stream: The stream that orders the work.)");
  type.def("clip_by_norm", clip_by_norm, "norm"_a, "max_norm"_a, nb::kw_only(), stream, R"(
Multiplies every element by `min(1, max_norm / (norm + 1e-6))`, unless the norm is not finite.

Args:
    norm: The array that the method `norm` has filled.
    max_norm: The limit for the norm.
    stream: The stream that orders the work.)");
  type.def("clip_by_value", clip_by_value, "max_value"_a, nb::kw_only(), stream, R"(
Clamps every element to the range from `-max_value` to `max_value`. A NaN stays.

Args:
    max_value: The limit for each element's magnitude.
    stream: The stream that orders the work.)");
}

}  // namespace

void bind_kernels(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Context> context(module, "Context", R"(
The device that the kernels of a `TensorList` run on, and on the host their threads.

Args:
    device: "cpu", "cuda" for the current GPU, or "cuda:N".
    threads: The number of threads on the host. By default it is `SHARDWISE_THREADS`, or this rank's
        share of the cores.)");
  context.def("__init__", create_context, "device"_a = "cpu", nb::kw_only(), "threads"_a = none);
  bind_list(module);
  module.def("update", update, "params"_a, "grads"_a, "optimizer"_a, "steps"_a, nb::kw_only(),
             "moment1"_a = none, "moment2"_a = none, "copies"_a = none, "norm"_a = none,
             "loss_scale"_a = none, "max_norm"_a = none, "max_value"_a = none, "stream"_a = none,
             R"(
Takes an optimizer step on your own arrays, without an engine or other ranks.

It unscales, clips, updates and casts in one pass over memory. The lists have one context, and their
arrays have the same sizes.

Args:
    params: The weights to update.
    grads: Their gradients, which are only read.
    optimizer: The settings, from `adamw`, `adam` or `sgd`.
    steps: An int64 for each array, zero at first, in which the call counts its steps.
    moment1: Adam's first moment or SGD's momentum, in float32 and zero at first.
    moment2: Adam's second moment, in float32 and zero at first.
    copies: Arrays that get the new weights in their own types, when `params` are master weights.
    norm: The result of `grads.norm`, which `max_norm` needs. If it is not finite, nothing changes.
    loss_scale: An array of one float32, by which the gradients and their norm are divided first.
    max_norm: The limit for the norm of the whole gradient. By default there is none.
    max_value: The limit for each element's magnitude, applied after `max_norm`. By default there is
        none.
    stream: The stream that orders the work.)");
  module.def("assign_buckets", assign_buckets, "arrays"_a, "max_bytes"_a, R"(
Sorts arrays, in their order, into buckets that each have one type and a limited size.

Args:
    arrays: The arrays, of which only the types and sizes matter.
    max_bytes: The most bytes in a bucket. A larger array gets a bucket to itself.

Returns:
    The number of each array's bucket. Buckets are numbered from 0, by their first use.)");
}

}  // namespace shardwise::python
