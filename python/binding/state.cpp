// The weights and optimizer state of shardwise.Engine.
#include <nanobind/stl/pair.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

Array weights(Engine& engine, const ParamKey& key, bool as_bytes) {
  const size_t param = engine.index_of(key);
  void* data = nullptr;
  engine.call(sw_engine_weights, param, &data);
  const std::shared_ptr<const void> owner =
      engine.scope ? std::shared_ptr<const void>(engine.scope) : engine.shared();
  const sw_dtype dtype = engine.params[param].dtype;
  if (as_bytes || bytes_of(dtype, 1) == 0) {
    return view(data, {bytes_of(dtype, engine.count_of(param))}, SW_U8, engine.place, owner);
  }
  return view(data, engine.shape_of(param), dtype, engine.place, owner);
}

std::pair<Array, size_t> shard(Engine& engine, const ParamKey& key, const std::string& tensor) {
  sw_shard part = SW_SHARD_INIT;
  engine.call(sw_engine_shard, engine.index_of(key), c_text(tensor), &part);
  const Place place = part.device == SW_DEVICE_HOST ? Place{} : engine.place;
  return {view(part.data, {part.count}, part.dtype, place, engine.shared()), part.first};
}

// The library checks the size, and in a collective call tells all ranks.
Buffer whole_tensor(const Engine& engine, size_t param, const std::string& tensor,
                    const std::optional<Array>& values, Access access) {
  const Buffer buffer = values ? Buffer(*values, "values", access) : Buffer();
  if (values && engine.place.device == SW_DEVICE_HOST) buffer.on(engine.place);
  const sw_dtype dtype = tensor == "weights" || tensor == "weights/pass"
                             ? engine.params[param].dtype
                         : tensor == "step" ? SW_I64
                                            : SW_F32;
  if (is_arithmetic(dtype)) buffer.of_known_type().of(dtype, buffer.count);
  require(
      is_arithmetic(dtype) || !values || buffer.stored_type == dtype || buffer.stored_type == SW_U8,
      "values must have the parameter's type, or be its bytes as uint8");
  return buffer;
}

template <Access kAccess, auto kFunction>
void transfer(Engine& engine, const ParamKey& key, const std::string& tensor,
              const std::optional<Array>& values, int root, const AnyStream& stream) {
  const size_t param = engine.index_of(key);
  const Buffer buffer = whole_tensor(engine, param, tensor, values, kAccess);
  engine.call(kFunction, param, c_text(tensor), buffer.data, bytes_of(buffer.dtype, buffer.count),
              root, engine.raw_stream(stream));
}

void read_alone(Engine& engine, const ParamKey& key, const std::string& tensor, const Array& values,
                const AnyStream& stream) {
  const size_t param = engine.index_of(key);
  const Buffer buffer = whole_tensor(engine, param, tensor, values, Access::kWrite);
  engine.call(sw_engine_read, param, c_text(tensor), buffer.data,
              bytes_of(buffer.dtype, buffer.count), engine.raw_stream(stream));
}

void gather_begin(Engine& engine, std::optional<size_t> unit, bool writable,
                  const AnyStream& stream) {
  engine.call(sw_engine_gather_begin, unit.value_or(SW_ALL_UNITS), writable,
              engine.raw_stream(stream));
  if (engine.stage == 3)
    engine.scope = std::make_shared<std::shared_ptr<sw_engine>>(engine.shared());
}

void gather_end(Engine& engine, const AnyStream& stream) {
  if (engine.scope.use_count() > 1) {
    fail(SW_ERROR_ORDER,
         "arrays from `weights` still point to the gathered memory: delete them first");
  }
  engine.call(sw_engine_gather_end, engine.raw_stream(stream));
  engine.scope.reset();
}

nb::bytes export_state(Engine& engine, const AnyStream& stream) {
  size_t bytes = 0;
  engine.call(sw_engine_local_bytes, &bytes);
  nb::bytes state(static_cast<const void*>(nullptr), bytes);
  engine.call(sw_engine_export, const_cast<void*>(state.data()), bytes, engine.raw_stream(stream));
  return state;
}

void import_state(Engine& engine, const nb::bytes& state, const AnyStream& stream) {
  engine.call(sw_engine_import, state.data(), state.size(), engine.raw_stream(stream));
}

void add_state(Engine& engine, const std::string& name) {
  engine.call(sw_engine_add_state, c_text(name));
}

}  // namespace

void bind_state(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  type.def("weights", weights, "param"_a, nb::kw_only(), "as_bytes"_a = false, R"(
Gives a view of a parameter's whole weights, in the engine's memory.

Up to stage 2 the view stays valid and follows the updates. At stage 3 it is valid only while the
unit is acquired, or between `gather_begin` and `gather_end`.

Args:
    param: The parameter's name or index.
    as_bytes: Gives a flat array of uint8, for a type that your framework lacks. A type of fewer
        than 8 bits always comes as bytes.

Returns:
    An array for your framework's `from_dlpack`.)");
  type.def("shard", shard, "param"_a, "tensor"_a, R"(
Gives a view of this rank's shard of one of a parameter's tensors.

Write to it only between `clip` and `update`, alike on every replica, and never to "weights".
`edit_grads` allows writes to "grad/sum".

Args:
    param: The parameter's name or index.
    tensor: "weights", "master", "moment1", "moment2", "grad", "grad/sum" or an added state.

Returns:
    The shard as a flat array, which may be empty, and the position of its first element in the
    flattened tensor.)");
  type.def("add_state", add_state, "name"_a, R"(
Gives each parameter of the `external` groups one more tensor of state. Every rank must call it.

The tensor is float32 and zero at first, and is sharded and saved like Adam's moments.

Args:
    name: The tensor's name, which has no slash.)");
  type.def("reconcile", on_stream<sw_engine_reconcile>, nb::kw_only(), stream, R"(
Takes your writes to the whole weights into the "master" shards.

The engine does that by itself, except between `clip` and `update`. If you write to the weights
there, call this on every rank before you step the shards.

Args:
    stream: The stream that orders the work.)");
  type.def("read", read_alone, "param"_a, "tensor"_a, "values"_a, nb::kw_only(), stream, R"(
Copies one of a parameter's tensors, whole, to your array. It needs no other rank.

Args:
    param: The parameter's name or index.
    tensor: "weights", "master", "moment1", "moment2", "step" or a name from `add_state`. Besides,
        "weights/pass" is the weights as `acquire` gives them, "grad/sum" is the sum of the reduced
        gradients, and "grad/local" is what this rank has yet to reduce.
    values: The array to fill. Weights have the parameter's type, "step" is one int64, and the other
        tensors are float32.
    stream: The stream that orders the work.)");
  type.def("get_tensor", transfer<Access::kWrite, sw_engine_get_tensor>, "param"_a, "tensor"_a,
           "values"_a.none(), nb::kw_only(), "root"_a = 0, stream, R"(
Copies one of a parameter's tensors, whole, to one rank's array. Every rank must call it.

Args:
    param: The parameter's name or index.
    tensor: "weights", "master", "moment1", "moment2", "grad", "step" or a name from `add_state`.
    values: On the root, the array to fill, of the type that `read` describes. Others pass None.
    root: The rank that gets the values.
    stream: The stream that orders the work.)");
  type.def("set_tensor", transfer<Access::kRead, sw_engine_set_tensor>, "param"_a, "tensor"_a,
           "values"_a.none(), nb::kw_only(), "root"_a = 0, stream, R"(
Sets one of a parameter's tensors to one rank's values. Every rank must call it.

Args:
    param: The parameter's name or index.
    tensor: A name that `get_tensor` takes. Setting "weights" or "master" sets both.
    values: On the root, the whole tensor, of the type that `read` describes. Others pass None.
    root: The rank that has the values.
    stream: The stream that orders the work.)");
  type.def("gather_begin", gather_begin, "unit"_a = nb::none(), nb::kw_only(), "writable"_a = false,
           stream, R"(
Makes weights whole until `gather_end`, so that `weights` gives them. Every rank must call it.

No unit may be acquired meanwhile.

Args:
    unit: The unit to gather. By default all are gathered.
    writable: Makes `gather_end` keep what rank 0 has written to the weights.
    stream: The stream whose work will use the weights.)");
  type.def("gather_end", gather_end, nb::kw_only(), stream, R"(
Ends what `gather_begin` began. Every rank must call it.

If the weights were writable, rank 0's values become those of every rank. At stage 3 their memory is
freed, so delete the arrays from `weights` first.

Args:
    stream: The stream whose work has used the weights.)");
  type.def("export_state", export_state, nb::kw_only(), stream, R"(
Copies all that this rank holds to host memory, for a rollback. Call it between steps.

Args:
    stream: The stream that orders the work.

Returns:
    The bytes for `import_state`. They are no file format, and only this version imports them.)");
  type.def("import_state", import_state, "state"_a, nb::kw_only(), stream, R"(
Restores what the ranks exported at one moment, and forgets any gradients. Every rank must call it.

Args:
    state: What `export_state` returned on this rank, from an engine with the same shards.
    stream: The stream that orders the work.)");
}

}  // namespace shardwise::python
