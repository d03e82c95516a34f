// shardwise.Engine: its weights, optimizer state, memory and time.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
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

sw_memory_report memory(Engine& engine) {
  sw_memory_report report = SW_MEMORY_REPORT_INIT;
  engine.call(sw_engine_memory, &report);
  return report;
}

sw_phase_report phase(Engine& engine, const std::string& name) {
  const int which = choose(
      name, {"forward", "backward", "gather", "reduce", "norm", "update", "offload"}, "phase");
  sw_phase_report report = SW_PHASE_REPORT_INIT;
  engine.call(sw_engine_phase, static_cast<sw_phase>(which), &report);
  return report;
}

}  // namespace

void bind_state(nb::module_& module, nb::class_<Engine>& engine) {
  nb::class_<sw_memory_report>(module, "MemoryReport")
      .def_ro("weights", &sw_memory_report::weights)
      .def_ro("gradients", &sw_memory_report::gradients)
      .def_ro("optimizer", &sw_memory_report::optimizer)
      .def_ro("buffers", &sw_memory_report::buffers)
      .def_ro("offloaded", &sw_memory_report::offloaded)
      .def_ro("idle", &sw_memory_report::idle);
  nb::class_<sw_phase_report>(module, "PhaseReport")
      .def_ro("count", &sw_phase_report::count)
      .def_ro("bytes", &sw_phase_report::bytes)
      .def_ro("seconds", &sw_phase_report::seconds);

  const auto stream = "stream"_a = nb::none();
  engine
      .def("weights", weights, "param"_a, nb::kw_only(), "as_bytes"_a = false,
           "The whole weights, in the engine's memory. At stage 3 they are valid only while their\n"
           "unit is acquired or gathered. A packed type comes as bytes.")
      .def(
          "reconcile",
          [](Engine& e, const AnyStream& on) { e.call(sw_engine_reconcile, e.raw_stream(on)); },
          nb::kw_only(), stream,
          "Takes writes to the weights into the master shards, between `clip` and `update`.")
      .def("shard", shard, "param"_a, "tensor"_a,
           "This rank's flat part of weights, master, moment1, moment2, grad or an added state, "
           "and\n"
           "the position of its first element.")
      .def(
          "add_state",
          [](Engine& e, const std::string& name) { e.call(sw_engine_add_state, c_text(name)); },
          "name"_a, "Gives the parameters of external groups one more float32 tensor. Collective.")
      .def("read", read_alone, "param"_a, "tensor"_a, "values"_a, nb::kw_only(), stream,
           "Copies a whole tensor to `values`. It needs no other rank.")
      .def("get_tensor", transfer<Access::kWrite, sw_engine_get_tensor>, "param"_a, "tensor"_a,
           "values"_a.none(), nb::kw_only(), "root"_a = 0, stream,
           "Copies a whole tensor, or \"step\", to the root's `values`. Collective.")
      .def("set_tensor", transfer<Access::kRead, sw_engine_set_tensor>, "param"_a, "tensor"_a,
           "values"_a.none(), nb::kw_only(), "root"_a = 0, stream, "The reverse. Collective.")
      .def("gather_begin", gather_begin, "unit"_a = nb::none(), nb::kw_only(), "writable"_a = false,
           stream, "Until `gather_end`, `weights` gives those of a unit, or of all. Collective.")
      .def("gather_end", gather_end, nb::kw_only(), stream,
           "If they were writable, rank 0's values become the weights. Collective.")
      .def("export_state", export_state, nb::kw_only(), stream,
           "All that this rank holds, for a rollback. It is not a file format.")
      .def(
          "import_state",
          [](Engine& e, const nb::bytes& state, const AnyStream& on) {
            e.call(sw_engine_import, state.data(), state.size(), e.raw_stream(on));
          },
          "state"_a, nb::kw_only(), stream)
      .def("memory", memory, "The bytes that the engine holds on this rank, by kind.")
      .def(
          "profile", [](Engine& e, bool on) { e.call(sw_engine_profile, on); }, "on"_a = true,
          "Turns timing and tracing on or off.")
      .def("phase", phase, "name"_a,
           "Totals of forward, backward, gather, reduce, norm, update or offload.")
      .def(
          "write_trace",
          [](Engine& e, const std::filesystem::path& path) {
            e.call(sw_engine_write_trace, c_text(path.native()));
          },
          "path"_a);
}

}  // namespace shardwise::python
