// Tensor lists, their kernels, and the settings of optimizers.
#include <nanobind/stl/pair.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Betas = std::pair<double, double>;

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

void bind_optimizers(nb::module_& module) {
  nb::class_<sw_optimizer>(module, "Optimizer",
                           "The settings of a parameter group, with the meanings of torch.optim.")
      .def_rw("lr", &sw_optimizer::lr)
      .def_rw("weight_decay", &sw_optimizer::weight_decay);
  const auto def_adam = [&](const char* name, const sw_optimizer& usual) {
    module.def(
        name,
        [usual](double lr, const Betas& betas, double eps, double decay) {
          return sw_optimizer{sizeof usual, usual.algorithm, 0,   lr, decay,
                              betas.first,  betas.second,    eps, 0,  0};
        },
        "lr"_a = usual.lr, nb::kw_only(), "betas"_a = Betas(usual.beta1, usual.beta2),
        "eps"_a = usual.eps, "weight_decay"_a = usual.weight_decay);
  };
  def_adam("adamw", SW_ADAMW_INIT);
  def_adam("adam", SW_ADAM_INIT);
  module.def(
      "sgd",
      [](double lr, double momentum, double dampening, double decay, bool nesterov) {
        sw_optimizer settings = SW_SGD_INIT;
        settings.lr = lr;
        settings.momentum = momentum;
        settings.dampening = dampening;
        settings.weight_decay = decay;
        settings.nesterov = nesterov;
        return settings;
      },
      "lr"_a = 1e-3, nb::kw_only(), "momentum"_a = 0.0, "dampening"_a = 0.0, "weight_decay"_a = 0.0,
      "nesterov"_a = false);
  module.def(
      "external", []() -> sw_optimizer { return SW_EXTERNAL_INIT; },
      "For a group that the caller steps; see `Engine.clip`.");
}

}  // namespace

void bind_kernels(nb::module_& module) {
  const auto none = nb::none();
  const auto stream = "stream"_a = none;
  bind_optimizers(module);
  nb::class_<Context>(module, "Context", "The device that kernels run on, and their threads.")
      .def("__init__", create_context, "device"_a = "cpu", nb::kw_only(), "threads"_a = none);
  nb::class_<TensorList>(module, "TensorList",
                         "A table of arrays that is built once. Scalars, such as a norm, are\n"
                         "arrays of one element, so that they can stay on a GPU.")
      .def("__init__", create_list, "context"_a, "arrays"_a, nb::kw_only(), "alignment"_a = 0)
      .def("offset", &TensorList::offset, "index"_a, "Where an array starts in a flat buffer.")
      .def_prop_ro("flat_size",
                   [](const TensorList& list) { return list.offset(list.buffers.size()); })
      .def("flatten", convert<Access::kWrite, sw_flatten>, "flat"_a, nb::kw_only(), "scale"_a = 1.0,
           "accumulate"_a = false, stream, "flat = scale * arrays, or adds that.")
      .def("unflatten", convert<Access::kRead, sw_unflatten>, "flat"_a, nb::kw_only(),
           "scale"_a = 1.0, "accumulate"_a = false, stream, "arrays = scale * flat, or adds that.")
      .def("norm", norm, "out"_a, nb::kw_only(), "p"_a = 2.0, "comm"_a = none, stream,
           "Stores the norm of all elements, with `comm` those of all ranks, as a float64.")
      .def(
          "clip_by_norm",
          [](TensorList& list, const Array& total, double max_norm, const AnyStream& on) {
            const StreamUse work = list.use_on(on);
            const Buffer b = work.read(total, "norm").of(SW_F64, 1);
            list.call(sw_clip_by_norm, static_cast<const double*>(b.data), max_norm, work.stream());
          },
          "norm"_a, "max_norm"_a, nb::kw_only(), stream)
      .def(
          "clip_by_value",
          [](TensorList& list, double max_value, const AnyStream& on) {
            list.call(sw_clip_by_value, max_value, list.use_on(on).stream());
          },
          "max_value"_a, nb::kw_only(), stream);
  module.def("update", update, "params"_a, "grads"_a, "optimizer"_a, "steps"_a, nb::kw_only(),
             "moment1"_a = none, "moment2"_a = none, "copies"_a = none, "norm"_a = none,
             "loss_scale"_a = none, "max_norm"_a = none, "max_value"_a = none, stream,
             "One optimizer step in one pass over memory: unscale, clip, update and cast. `steps`\n"
             "has an int64 for each array, and `loss_scale` is a float32.");
  module.def("assign_buckets", assign_buckets, "arrays"_a, "max_bytes"_a,
             "Each array's bucket. A bucket has one type, and at most `max_bytes` or one array.");
}

}  // namespace shardwise::python
