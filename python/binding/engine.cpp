// shardwise.Engine: its creation, passes and steps.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include <map>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

constexpr auto kRoles = {"trained", "frozen", "buffer", "frozen_with_master"};
using Limit = std::optional<double>;
using Flag = std::optional<bool>;
using Reshard = std::variant<bool, std::vector<bool>>;

struct StepReport {
  sw_step_report values = SW_STEP_REPORT_INIT;
  std::vector<bool> stepped;
};

void create_param(Param* self, const std::string& name, const std::optional<Array>& data,
                  const std::optional<std::vector<int64_t>>& shape,
                  const std::optional<std::string>& dtype, size_t group, size_t unit,
                  const std::optional<std::string>& tied_to, const std::string& role) {
  require(data ? shape.has_value() == dtype.has_value() : shape.has_value(),
          "a parameter takes either data, or a shape and perhaps a dtype, or all three");
  Param param{name,
              data,
              shape.value_or(std::vector<int64_t>()),
              to_dtype(dtype.value_or("float32")),
              group,
              unit,
              tied_to,
              static_cast<sw_role>(choose(role, kRoles, "role"))};
  if (data) {
    const Buffer buffer(*data, c_text(name), Access::kRead);
    if (!shape) {
      require(buffer.stored_type.has_value(), "the library has no such type as that of data");
      param.dtype = *buffer.stored_type;
      param.shape.assign(buffer.array.shape_ptr(), buffer.array.shape_ptr() + buffer.array.ndim());
      if (const int lanes = buffer.array.dtype().lanes; lanes > 1) {
        if (param.shape.empty()) param.shape = {1};
        param.shape.back() *= lanes;
      }
    } else {
      buffer.of_known_type().of(SW_U8, bytes_of(param.dtype, param.count()));
    }
  }
  new (self) Param(std::move(param));
}

// The caller's objects that an engine goes on using after it is created.
struct Borrowed {
  KeepAlive transport;
  KeepAlive allocator;
  std::vector<Buffer> arrays;
};

void create_engine(Engine* self, Communicator& comm, std::vector<Param> params,
                   std::optional<int> stage, const std::optional<std::string>& preset,
                   const std::optional<std::vector<sw_optimizer>>& groups,
                   std::optional<int> shard_ranks, double norm_type, const sw_scaler* scaler,
                   const std::optional<std::string>& wire_dtype, bool weighted, bool strict,
                   bool inference, Flag move_params_to_cpu, Flag move_grads_to_cpu,
                   std::optional<size_t> bucket_bytes,
                   const std::optional<std::vector<size_t>>& grad_order, bool write_back,
                   const std::optional<Reshard>& reshard_after_forward, Flag prefetch, bool poison,
                   const std::optional<AllocatorObject>& allocator,
                   std::optional<int64_t> max_skips, std::optional<double> min_loss_scale,
                   bool trusts_writes, std::optional<int> state_bits,
                   const std::optional<std::string>& compress, const AnyStream& stream) {
  sw_engine_options o = SW_ENGINE_OPTIONS_INIT;
  if (preset) check(sw_preset_apply(c_text(*preset), &o));
  o.stage = stage.value_or(o.stage);
  o.groups = groups ? groups->data() : nullptr;
  o.group_count = groups ? groups->size() : 0;
  o.shard_ranks = shard_ranks.value_or(0);
  o.norm_type = norm_type;
  o.scaler = scaler;
  if (wire_dtype) o.wire_dtype = to_dtype(*wire_dtype);
  o.weighted = weighted;
  o.strict = strict;
  o.inference = inference;
  o.move_params_to_cpu = move_params_to_cpu.value_or(o.move_params_to_cpu);
  o.move_grads_to_cpu = move_grads_to_cpu.value_or(o.move_grads_to_cpu);
  o.bucket_bytes = bucket_bytes.value_or(o.bucket_bytes);
  require(!grad_order || grad_order->size() == params.size(),
          "grad_order must list each parameter");
  o.grad_order = grad_order ? grad_order->data() : nullptr;
  o.write_back = write_back;
  o.prefetch = prefetch.value_or(o.prefetch);
  o.poison = poison;
  require(max_skips.value_or(1) > 0 && min_loss_scale.value_or(1) > 0,
          "max_skips and min_loss_scale must be above 0, or None");
  o.max_skips = max_skips.value_or(0);
  o.min_loss_scale = min_loss_scale.value_or(0);
  o.trusts_writes = trusts_writes;
  require(state_bits != 0, "state_bits must be 8 or 32, but is 0");
  o.state_bits = state_bits.value_or(0);
  if (compress) {
    o.compress =
        static_cast<sw_codec>(SW_CODEC_INT8 + choose(*compress, {"int8", "int4"}, "compress"));
  }
  o.stream = StreamUse(comm.place, stream).stream();
  const auto allocator_calls = allocator ? wrap(*allocator) : nullptr;
  o.allocator = allocator ? &allocator_calls->table : nullptr;

  std::vector<int32_t> reshards;
  if (reshard_after_forward && std::holds_alternative<bool>(*reshard_after_forward)) {
    o.reshard_after_forward = std::get<bool>(*reshard_after_forward);
  } else if (reshard_after_forward) {
    const auto& each = std::get<std::vector<bool>>(*reshard_after_forward);
    reshards.assign(each.begin(), each.end());
    o.reshard_units = reshards.data();
    for (const Param& param : params) {
      require(param.unit < each.size(), "reshard_after_forward needs an entry for each unit");
    }
  }

  const auto borrowed =
      std::make_shared<Borrowed>(Borrowed{comm.holdings->transport, allocator_calls, {}});
  std::vector<Buffer> initial;
  std::vector<sw_param> table;
  for (const Param& p : params) {
    const bool is_borrowed = write_back || p.role == SW_BUFFER;
    const Buffer data =
        p.data ? Buffer(*p.data, c_text(p.name), is_borrowed ? Access::kWrite : Access::kRead)
               : Buffer();
    if (p.data && (is_borrowed || comm.place.device == SW_DEVICE_HOST)) data.on(comm.place);
    (is_borrowed ? borrowed->arrays : initial).push_back(data);
    table.push_back(p.to_c(data.data));
  }
  sw_engine* raw = nullptr;
  with_allocator_error(allocator_calls, [&] {
    return comm.call(sw_engine_create, table.data(), table.size(), sizeof(sw_param), &o, &raw);
  });

  std::unordered_map<std::string, size_t> indices;
  for (Param& param : params) {
    param.data.reset();
    indices.emplace(param.name, indices.size());
  }
  new (self) Engine{{raw, sw_engine_destroy, borrowed},
                    comm.place,
                    std::move(params),
                    std::move(indices),
                    {},
                    o.stage,
                    allocator_calls};
}

std::optional<Array> acquire(Engine& engine, size_t unit, bool backward,
                             const std::optional<Array>& into, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  const auto member = std::find_if(engine.params.begin(), engine.params.end(), [&](const Param& p) {
    return p.unit == unit && p.role != SW_BUFFER;
  });
  size_t offset = 0;
  size_t bytes = 0;
  if (engine.stage == 3 && member != engine.params.end()) {
    check(sw_engine_locate(engine.shared().get(), member - engine.params.begin(), &offset, &bytes));
  }
  const Buffer destination = work.write(into, "into");
  if (engine.stage == 3) destination.of(SW_U8, bytes);
  void* address = nullptr;
  engine.call(sw_engine_acquire, unit, backward ? SW_BACKWARD : SW_FORWARD, destination.data,
              &address, work.stream());
  if (into || address == nullptr) return into;
  return view(address, {bytes}, SW_U8, engine.place, engine.shared());
}

std::pair<Array, bool> grad_buffer(Engine& engine, const ParamKey& key, bool zero,
                                   const AnyStream& stream) {
  const size_t param = engine.index_of(key);
  void* grad = nullptr;
  int add = 1;
  engine.call(sw_engine_grad_buffer, param, &grad, zero ? nullptr : &add,
              engine.raw_stream(stream));
  return {
      view(grad, engine.shape_of(param), engine.params[param].dtype, engine.place, engine.shared()),
      add != 0};
}

void add_grad(Engine& engine, const ParamKey& key, const Array& grad, const AnyStream& stream) {
  const size_t param = engine.index_of(key);
  const StreamUse work(engine.place, stream);
  const Buffer buffer = work.read(grad, "grad");
  buffer.of_known_type().of(buffer.dtype, engine.count_of(param));
  engine.call(sw_engine_add_grad, param, buffer.data, buffer.dtype, work.stream());
}

void add_grads(Engine& engine, const std::vector<std::pair<ParamKey, std::optional<Array>>>& grads,
               bool ready, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  std::vector<Buffer> buffers;
  std::vector<sw_gradient> items;
  for (const auto& [key, grad] : grads) {
    const size_t param = engine.index_of(key);
    const Buffer& buffer = buffers.emplace_back(work.read(grad, "grad"));
    buffer.of_known_type().of(buffer.dtype, engine.count_of(param));
    // An empty array may have no address, but counts as a gradient all the same.
    if (grad && buffer.count == 0)
      engine.call(sw_engine_add_grad, param, buffer.data, buffer.dtype, work.stream());
    items.push_back({param, buffer.data, buffer.dtype, ready ? 1 : 0});
  }
  engine.call(sw_engine_add_grads, items.data(), items.size(), sizeof(sw_gradient), work.stream());
}

std::vector<size_t> find_used(Engine& engine, std::vector<size_t> params, const AnyStream& stream) {
  std::vector<uint8_t> used(engine.params.size());
  for (const size_t param : params) used[engine.index_of(param)] = 1;
  engine.call(sw_engine_find_used, used.data(), engine.raw_stream(stream));
  std::erase_if(params, [&](size_t param) { return used[param] == 0; });
  return params;
}

void edit_grads(Engine& engine, const std::optional<std::vector<size_t>>& used,
                const AnyStream& stream) {
  std::vector<uint8_t> flags(engine.params.size());
  for (const size_t param : used.value_or(std::vector<size_t>())) flags[engine.index_of(param)] = 1;
  engine.call(sw_engine_edit_grads, used ? flags.data() : nullptr, engine.raw_stream(stream));
}

void grad_norms(Engine& engine, const Array& out, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  const Buffer buffer = work.write(out, "out").of(SW_F64, engine.params.size());
  engine.call(sw_engine_grad_norms, static_cast<double*>(buffer.data), work.stream());
}

StepReport report(Engine& engine) {
  StepReport result;
  std::vector<uint8_t> stepped(engine.params.size());
  result.values.stepped = stepped.data();
  engine.call(sw_engine_wait, &result.values);
  result.stepped.assign(stepped.begin(), stepped.end());
  return result;
}

template <auto kFunction>
void on_stream(Engine& engine, const AnyStream& stream) {
  engine.call(kFunction, engine.raw_stream(stream));
}

template <auto kFunction>
void with_clipping(Engine& engine, Limit max_norm, Limit max_value, const AnyStream& stream) {
  const sw_clipping clipping = to_clipping(max_norm, max_value);
  engine.call(kFunction, &clipping, engine.raw_stream(stream));
}

void bind_values(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Param>(module, "Param", "A parameter of an engine.")
      .def("__init__", create_param, "name"_a, "data"_a = none, nb::kw_only(), "shape"_a = none,
           "dtype"_a = none, "group"_a = 0, "unit"_a = 0, "tied_to"_a = none, "role"_a = "trained",
           "Without `data` it starts as zeros. With a `shape` and a `dtype`, `data` is its bytes.\n"
           "`role` is trained, frozen, frozen_with_master or buffer.")
      .def_ro("name", &Param::name)
      .def_ro("shape", &Param::shape)
      .def_ro("tied_to", &Param::tied_to)
      .def_prop_ro("dtype", [](const Param& param) { return name_of(param.dtype); })
      .def_prop_ro("role", [](const Param& param) { return kRoles.begin()[param.role]; });

  const sw_scaler usual = SW_SCALER_INIT;
  nb::class_<sw_scaler>(module, "Scaler", "The rule of a dynamic loss scale.")
      .def(
          "__init__",
          [](sw_scaler* self, double initial, double growth, double backoff, int64_t interval) {
            *self = {sizeof(sw_scaler), initial, growth, backoff, interval};
          },
          "initial"_a = usual.initial, nb::kw_only(), "growth"_a = usual.growth,
          "backoff"_a = usual.backoff, "interval"_a = usual.interval);

  using Report = const StepReport&;
  nb::class_<StepReport>(module, "StepReport")
      .def_prop_rw(
          "norm", [](Report r) { return r.values.norm; },
          [](StepReport& r, double norm) { r.values.norm = norm; },
          "The norm of the averaged and unscaled gradient, before clipping.")
      .def_prop_ro("overflow", [](Report r) { return r.values.overflow != 0; })
      .def_prop_ro("skipped", [](Report r) { return r.values.skipped != 0; })
      .def_prop_ro("weight", [](Report r) { return r.values.weight; })
      .def_prop_ro(
          "loss_scale", [](Report r) { return r.values.loss_scale; },
          "The loss scale of the next step.")
      .def_ro("stepped", &StepReport::stepped, "For each parameter, whether it takes this step.");

  module.def(
      "presets",
      [] {
        std::map<std::string, std::string> all;
        for (size_t i = 0; sw_preset_name(i) != nullptr; ++i)
          all[sw_preset_name(i)] = sw_preset_description(i);
        return all;
      },
      "The names of the presets, with their descriptions.");
  module.def("preset_settings", [](const std::string& name) {
    sw_engine_options o = SW_ENGINE_OPTIONS_INIT;
    check(sw_preset_apply(c_text(name), &o));
    return std::map<std::string, int>{{"stage", o.stage},
                                      {"reshard_after_forward", o.reshard_after_forward}};
  });
}

void bind_passes(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  using On = const AnyStream&;
  type.def("acquire", acquire, "unit"_a, nb::kw_only(), "backward"_a = false, "into"_a = nb::none(),
           stream,
           "Makes a unit's weights whole until the matching `release`. At stage 3 it is\n"
           "collective, and returns the unit's bytes; see `locate`.")
      .def(
          "release",
          [](Engine& e, size_t unit, bool backward, On on) {
            e.call(sw_engine_release, unit, backward ? SW_BACKWARD : SW_FORWARD, e.raw_stream(on));
          },
          "unit"_a, nb::kw_only(), "backward"_a = false, stream)
      .def(
          "locate",
          [](Engine& e, const ParamKey& key) {
            std::pair<size_t, size_t> place;
            check(sw_engine_locate(e.shared().get(), e.index_of(key), &place.first, &place.second));
            return place;
          },
          "param"_a, "At stage 3, its offset in its unit and the unit's size, in bytes.")
      .def("sync_buffers", on_stream<sw_engine_sync_buffers>, nb::kw_only(), stream,
           "Gives every buffer rank 0's values. Collective.")
      .def("grad_buffer", grad_buffer, "param"_a, nb::kw_only(), "zero"_a = true, stream,
           "Lends the gradient's buffer, and says whether to add to it or else to overwrite it.\n"
           "With `zero`, adding is always right.")
      .def("add_grad", add_grad, "param"_a, "grad"_a, nb::kw_only(), stream)
      .def("add_grads", add_grads, "grads"_a, nb::kw_only(), "ready"_a = false, stream,
           "Adds each pair of a parameter and its gradient or None, with one launch for each\n"
           "bucket. With `ready` it also calls `grad_ready` on them.")
      .def(
          "grad_bucket",
          [](Engine& e, const ParamKey& key) {
            size_t bucket = 0;
            e.call(sw_engine_grad_bucket, e.index_of(key), &bucket);
            return bucket;
          },
          "param"_a, "Gradients with the same bucket are reduced together.")
      .def(
          "grad_ready",
          [](Engine& e, const ParamKey& key, On on) {
            e.call(sw_engine_grad_ready, e.index_of(key), e.raw_stream(on));
          },
          "param"_a, nb::kw_only(), stream, "Lets the gradient be reduced while the pass goes on.")
      .def("backward_end", on_stream<sw_engine_backward_end>, nb::kw_only(), stream,
           "Ends a backward pass. Collective.")
      .def("find_used", find_used, "params"_a, nb::kw_only(), stream,
           "Returns those `params` that have had a gradient on any rank in this step. Collective.")
      .def("grad_norms", grad_norms, "out"_a, nb::kw_only(), stream,
           "Stores the norm of each parameter's summed gradient in a float64 array.")
      .def("edit_grads", edit_grads, "used"_a = nb::none(), nb::kw_only(), stream,
           "Allows writes to the shards of \"grad/sum\". `used` lists the parameters that are to\n"
           "count as having a gradient. Collective.")
      .def(
          "drop_grad",
          [](Engine& e, const ParamKey& key, const AnyStream& on) {
            e.call(sw_engine_drop_grad, e.index_of(key), e.raw_stream(on));
          },
          "param"_a, nb::kw_only(), stream, "Forgets a gradient that is not yet reduced.")
      .def("free_grads", on_stream<sw_engine_free_grads>, nb::kw_only(), stream,
           "Lets the activations have the memory of the last step's gradients.")
      .def("announce_pass", forwarding<sw_engine_announce_pass, Engine, uint64_t>, "position"_a,
           "Lets the other ranks see that this one begins a pass at that point of the program.")
      .def(
          "has_missed_pass",
          [](Engine& e, uint64_t position) {
            int missed = 0;
            e.call(sw_engine_has_missed_pass, position, &missed);
            return missed != 0;
          },
          "position"_a,
          "Whether another rank has announced a pass before `position` that this one has not.")
      .def(
          "grad_order",
          [](Engine& e) {
            std::vector<size_t> order(e.params.size());
            e.call(sw_engine_grad_order, order.data());
            return order;
          },
          "The order of the first pass's gradients, for the next engine's `grad_order`.")
      .def("set_sync", forwarding<sw_engine_set_sync, Engine, bool>, "sync"_a,
           "Sets whether backward passes reduce their gradients.")
      .def("add_weight", forwarding<sw_engine_add_weight, Engine, double>, "weight"_a,
           "Adds to the number of samples or tokens that the losses were summed over.")
      .def(
          "next_batch",
          [](Engine& e, bool has_batch) {
            int any = 0;
            e.call(sw_engine_next_batch, has_batch, &any);
            return any != 0;
          },
          "has_batch"_a,
          "Whether any rank has a batch. The gradients of those without are discarded. "
          "Collective.")
      .def("end_batches", forwarding<sw_engine_end_batches, Engine>,
           "Stops the discarding that `next_batch` began, for a loop that is left early.");
}

void bind_steps(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto max_norm = "max_norm"_a = nb::none();
  const auto max_value = "max_value"_a = nb::none();
  type.def_prop_ro(
          "loss_scale",
          [](Engine& e) {
            const float* scale = nullptr;
            e.call(sw_engine_loss_scale, &scale);
            return view(const_cast<float*>(scale), {}, SW_F32, e.place, e.shared());
          },
          nb::rv_policy::move, "The factor for the loss, which steps change.")
      .def(
          "unscale",
          [](Engine& e, const Array& scale, const AnyStream& on) {
            const StreamUse work(e.place, on);
            const Buffer buffer = work.read(scale, "scale").of(SW_F32, 1);
            e.call(sw_engine_unscale, static_cast<const float*>(buffer.data), work.stream());
          },
          "scale"_a, nb::kw_only(), stream,
          "Divides this step's gradients by a loss scale of the caller's own.")
      .def(
          "set_optimizer",
          [](Engine& e, size_t group, const sw_optimizer& optimizer) {
            e.call(sw_engine_set_optimizer, group, &optimizer);
          },
          "group"_a, "optimizer"_a)
      .def("step", with_clipping<sw_engine_step>, nb::kw_only(), max_norm, max_value, stream,
           "Calls `norm` and then `update`. Collective.")
      .def(
          "norm",
          [](Engine& e, const std::optional<Array>& out, const AnyStream& on) {
            const StreamUse work(e.place, on);
            const Buffer buffer = work.write(out, "out").of(SW_F64, 1);
            e.call(sw_engine_norm, static_cast<double*>(buffer.data), work.stream());
          },
          "out"_a = nb::none(), nb::kw_only(), stream,
          "Completes the gradient's norm. An update or a skip must follow. Collective.")
      .def("clip", with_clipping<sw_engine_clip>, nb::kw_only(), max_norm, max_value, stream,
           "After `norm`, makes the shards of \"grad\" final, for an optimizer of the caller's.")
      .def("update", with_clipping<sw_engine_update>, nb::kw_only(), max_norm, max_value, stream,
           "Updates every rank's weights, unless a gradient is inf or NaN. Collective.")
      .def("skip", on_stream<sw_engine_skip>, nb::kw_only(), stream,
           "Forgets this step's gradients. Collective.")
      .def("join", on_stream<sw_engine_join>, nb::kw_only(), stream,
           "Makes the stream and the engine each wait for the other's work so far.")
      .def(
          "wait", [](Engine& e) { e.call(sw_engine_wait, nullptr); },
          "Waits for the engine's work so far.")
      .def("report", report, "Waits, and reports on the latest step or norm.");
}

}  // namespace

size_t Engine::index_of(const ParamKey& key) const {
  const auto* name = std::get_if<std::string>(&key);
  const auto named = name != nullptr ? indices.find(*name) : indices.end();
  if (named != indices.end()) return named->second;
  if (name == nullptr && std::get<size_t>(key) < params.size()) return std::get<size_t>(key);
  fail(SW_ERROR_ARGUMENT,
       "the engine has no parameter " +
           (name != nullptr ? '"' + *name + '"' : std::to_string(std::get<size_t>(key))));
}

size_t Param::count() const {
  size_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

sw_param Param::to_c(void* values) const {
  return {c_text(name),
          dtype,
          static_cast<int32_t>(shape.size()),
          shape.data(),
          values,
          group,
          unit,
          c_text(tied_to),
          role,
          0};
}

nb::class_<Engine> bind_engine(nb::module_& module) {
  bind_values(module);
  const auto none = nb::none();
  nb::class_<Engine> type(
      module, "Engine",
      "Trains parameters on all ranks, at ZeRO stage 0 to 3. A parameter is named by its index or\n"
      "its name. engine.h describes each call and option in full.");
  type.def("__init__", create_engine, "comm"_a, "params"_a, nb::kw_only(), "stage"_a = none,
           "preset"_a = none, "groups"_a = none, "shard_ranks"_a = none, "norm_type"_a = 2.0,
           "scaler"_a = none, "wire_dtype"_a = none, "weighted"_a = false, "strict"_a = false,
           "inference"_a = false, "move_params_to_cpu"_a = none, "move_grads_to_cpu"_a = none,
           "bucket_bytes"_a = none, "grad_order"_a = none, "write_back"_a = false,
           "reshard_after_forward"_a = none, "prefetch"_a = none, "poison"_a = false,
           "allocator"_a = none, "max_skips"_a = none, "min_loss_scale"_a = none,
           "trusts_writes"_a = false, "state_bits"_a = none, "compress"_a = none, "stream"_a = none,
           "Collective. Options that are None are the preset's, or else those of stage 2 with "
           "AdamW.")
      .def_ro("stage", &Engine::stage)
      .def_ro("params", &Engine::params, nb::rv_policy::copy);
  closable(
      type,
      "Waits for a save in the background, and frees the engine once none of its arrays is left.");
  bind_passes(type);
  bind_steps(type);
  return type;
}

}  // namespace shardwise::python
