// The creation of a shardwise.Engine, and its presets.
#include <nanobind/stl/map.h>

#include <map>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Flag = std::optional<bool>;
using Reshard = std::variant<bool, std::vector<bool>>;

// Returns the index that a key stands for, among `count` parameters.
size_t find_param(const ParamIndices& indices, size_t count, const ParamKey& key) {
  const auto* name = std::get_if<std::string>(&key);
  const auto named = name != nullptr ? indices.find(*name) : indices.end();
  if (named != indices.end()) return named->second;
  if (name == nullptr && std::get<size_t>(key) < count) return std::get<size_t>(key);
  fail(SW_ERROR_ARGUMENT,
       "the engine has no parameter " +
           (name != nullptr ? '"' + *name + '"' : std::to_string(std::get<size_t>(key))));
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
                   const std::optional<std::vector<ParamKey>>& grad_order, bool write_back,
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
  ParamIndices indices;
  for (size_t i = 0; i < params.size(); ++i) indices.emplace(params[i].name, i);
  std::vector<size_t> order;
  if (grad_order) {
    for (const ParamKey& key : *grad_order)
      order.push_back(find_param(indices, params.size(), key));
    o.grad_order = order.data();
  }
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

  for (Param& param : params) param.data.reset();
  new (self) Engine{{raw, sw_engine_destroy, borrowed},
                    comm.place,
                    std::move(params),
                    std::move(indices),
                    {},
                    o.stage,
                    allocator_calls};
}

void bind_presets(nb::module_& module) {
  module.def(
      "presets",
      [] {
        std::map<std::string, std::string> all;
        for (size_t i = 0; sw_preset_name(i) != nullptr; ++i)
          all[sw_preset_name(i)] = sw_preset_description(i);
        return all;
      },
      R"(
Lists the presets that an `Engine` takes. A preset is a name for a stage and its settings.

Returns:
    Each preset's description, by its name.)");
  module.def("preset_settings", [](const std::string& name) {
    sw_engine_options o = SW_ENGINE_OPTIONS_INIT;
    check(sw_preset_apply(c_text(name), &o));
    return std::map<std::string, int>{{"stage", o.stage},
                                      {"reshard_after_forward", o.reshard_after_forward}};
  });
}

}  // namespace

size_t Engine::index_of(const ParamKey& key) const {
  return find_param(indices, params.size(), key);
}

void bind_engine(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Engine> type(module, "Engine", R"(
Trains parameters on all ranks, at ZeRO stage 0 to 3. Every rank must create it.

A step is one or more backward passes and then an update. In a pass you hand over each gradient
with `add_grad` or `grad_buffer`, and finish with `backward_end`. Then `step` updates the weights.
At stage 3 you also `acquire` and `release` each unit around its use. Gradients are averaged over
the ranks and summed over the passes.

A method is collective only if it says that every rank must call it. One that is called out of
order raises `OrderError` and changes nothing. The ranks give the same arguments here, except for
`strict`, `poison`, `write_back`, `allocator` and `stream`.

Args:
    comm: The ranks, and the device. The communicator stays free for other calls.
    params: The parameters. Methods take one by its name, or by its index in this list.
    stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights too.
        By default it is the preset's, or 2.
    preset: One of `presets`. It supplies `stage`, `reshard_after_forward`, `prefetch`,
        `move_params_to_cpu` and `move_grads_to_cpu`, where you do not give them.
    groups: The optimizer of each parameter group, from `adamw`, `adam`, `sgd` or `external`. By
        default there is one group, with AdamW.
    shard_ranks: For hybrid sharding, how many consecutive ranks share the shards of one replica.
        By default all ranks do.
    norm_type: The order of the gradient norm, which is above 0 or `math.inf`.
    scaler: The rule of a dynamic loss scale. By default the loss is not scaled.
    wire_dtype: The type in which gradients travel, by default their own. Sums are in float32.
    weighted: Divides the summed gradient by the total from `add_weight`, and not by the number of
        ranks.
    strict: Makes `backward_end` refuse once to end a pass that lacks a gradient, and name the
        parameter.
    inference: Freezes every parameter, so that there is no backward pass. It needs stage 0 or 3.
    move_params_to_cpu: On a GPU, keeps the master weights and the optimizer state in pinned host
        memory, and updates them there.
    move_grads_to_cpu: On a GPU, keeps the reduced gradients in host memory too.
    bucket_bytes: Up to stage 2, the size of the buckets in which gradients are reduced. By default
        it is 25 MiB.
    grad_order: Up to stage 2, the name or index of every parameter, in the order in which their
        gradients are expected. By default that is from last to first.
    write_back: Up to stage 2, copies the weights to each parameter's `data` whenever they change.
    reshard_after_forward: At stage 3, whether a unit is freed after its forward pass and gathered
        again for the backward pass, as it is by default. A list has an entry for each unit.
    prefetch: At stage 3, whether to gather the next unit while one is in use. It is on by default.
    poison: For debugging, fills released weights and reduced gradient buffers with NaN.
    allocator: Your framework's allocator, for the temporary buffers. By default the engine keeps
        pools of its own.
    max_skips: How many skipped steps in a row raise `DivergedError`, by default 20. Those after
        which the loss scale falls do not count.
    min_loss_scale: The loss scale at which a further overflow raises `DivergedError`. By default it
        is 1, or 1/256 of the first scale if that is less.
    trusts_writes: Turns off the search for writes to shards and to the `into` of `acquire`, for a
        framework that takes care of those itself.
    state_bits: 8 keeps the optimizer state in 8 bits, not 32. No group may then be `external`.
    compress: "int8" or "int4" encodes the gradients and weights that cross between machines.
    stream: The stream after whose work the initial values are read.)");
  type.def("__init__", create_engine, "comm"_a, "params"_a, nb::kw_only(), "stage"_a = none,
           "preset"_a = none, "groups"_a = none, "shard_ranks"_a = none, "norm_type"_a = 2.0,
           "scaler"_a = none, "wire_dtype"_a = none, "weighted"_a = false, "strict"_a = false,
           "inference"_a = false, "move_params_to_cpu"_a = none, "move_grads_to_cpu"_a = none,
           "bucket_bytes"_a = none, "grad_order"_a = none, "write_back"_a = false,
           "reshard_after_forward"_a = none, "prefetch"_a = none, "poison"_a = false,
           "allocator"_a = none, "max_skips"_a = none, "min_loss_scale"_a = none,
           "trusts_writes"_a = false, "state_bits"_a = none, "compress"_a = none,
           "stream"_a = none);
  type.def_ro("stage", &Engine::stage, "The ZeRO stage, from 0 to 3.");
  type.def_ro("params", &Engine::params, nb::rv_policy::copy,
              "The parameters, without their data.");
  closable(type, R"(
Waits for a save in the background, and frees the engine. It needs no other rank.

The memory stays as long as an array that the engine has returned. The end of a `with` block calls
this method.)");
  bind_passes(type);
  bind_steps(module, type);
  bind_state(type);
  bind_insight(module, type);
  bind_saving(module, type);
  bind_presets(module);
}

}  // namespace shardwise::python
