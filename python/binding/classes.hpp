// The classes that several of the binding's files use, and each file's function that binds it.
//
// Docstrings are in Google's style, and the manual's reference is generated from them. Python gets
// them as they are written, so their lines start in the first column.
#pragma once

#include <unordered_map>

#include "python/binding/arrays.hpp"

namespace shardwise::python {

struct Message;

// What must outlive a communicator's handle.
struct CommHoldings {
  // The caller's transport, which must also outlive all that is made from the communicator.
  KeepAlive transport;
  // The tagged messages whose Request is gone, and which may still use their arrays.
  std::vector<std::shared_ptr<Message>> dropped;
};

struct Communicator : Handle<sw_comm> {
  Communicator(sw_comm* raw, KeepAlive transport);

  // Calls `function(arguments..., comm, stream)`, as the C API's collectives take them.
  template <class Function, class... Arguments>
  void call_on(const StreamUse& work, Function function, Arguments... arguments) {
    call([&](sw_comm* raw) { return function(arguments..., raw, work.stream()); });
  }

  std::shared_ptr<CommHoldings> holdings;
  int rank;
  int size;
  Place place;

 private:
  Communicator(sw_comm* raw, std::shared_ptr<CommHoldings> kept);
};

// Reserves a communicator for one call, if there is one.
class CommUse {
 public:
  explicit CommUse(Communicator* comm) {
    if (comm != nullptr) use_.emplace(*comm);
  }
  sw_comm* get() const { return use_ ? use_->get() : nullptr; }

 private:
  std::optional<Handle<sw_comm>::Use> use_;
};

// shardwise.Param: an sw_param that owns its name and shape.
struct Param {
  size_t count() const;
  // Returns an sw_param that points into this object.
  sw_param to_c(void* values) const;

  std::string name;
  std::optional<Array> data;
  std::vector<int64_t> shape;
  sw_dtype dtype = SW_F32;
  size_t group = 0;
  size_t unit = 0;
  std::optional<std::string> tied_to;
  sw_role role = SW_TRAINED;
};

// Arguments that take any object, and have a protocol's name in the stubs.
class StoreObject : public nb::object {
  // NOLINTNEXTLINE(readability-redundant-member-init): it is in the macro.
  NB_OBJECT_DEFAULT(StoreObject, nb::object, "shardwise.protocols.Store", is_not_none)
};
class TransportObject : public nb::object {
  // NOLINTNEXTLINE(readability-redundant-member-init): it is in the macro.
  NB_OBJECT_DEFAULT(TransportObject, nb::object, "shardwise.protocols.Transport", is_not_none)
};
class AllocatorObject : public nb::object {
  // NOLINTNEXTLINE(readability-redundant-member-init): it is in the macro.
  NB_OBJECT_DEFAULT(AllocatorObject, nb::object, "shardwise.protocols.Allocator", is_not_none)
};

// The C API's table of callbacks for a Python store, transport or allocator.
template <class Table>
struct Callbacks {
  Table table;
  nb::object target;
  // The first exception of a store or an allocator, for the call that it has made fail.
  std::exception_ptr raised;
};
std::shared_ptr<Callbacks<sw_store>> wrap(const StoreObject& store);
std::shared_ptr<Callbacks<sw_transport>> wrap(const TransportObject& transport);
std::shared_ptr<Callbacks<sw_allocator>> wrap(const AllocatorObject& allocator);

// Makes a call. If it fails because the allocator has raised, that exception is raised in place of
// the library's. The allocator may be null.
template <class Call>
bool with_allocator_error(const std::shared_ptr<Callbacks<sw_allocator>>& allocator,
                          const Call& call) {
  try {
    return call();
  } catch (const nb::python_error&) {
    if (!allocator || !allocator->raised) throw;
    std::rethrow_exception(std::exchange(allocator->raised, nullptr));
  }
}

// A parameter's index or name.
using ParamKey = std::variant<size_t, std::string>;
// Each parameter's index, by its name.
using ParamIndices = std::unordered_map<std::string, size_t>;

struct Engine : Handle<sw_engine> {
  size_t index_of(const ParamKey& key) const;
  std::vector<size_t> shape_of(size_t param) const {
    return {params[param].shape.begin(), params[param].shape.end()};
  }
  // Returns the C API's stream for a call that has no arrays.
  sw_stream raw_stream(const AnyStream& stream) const { return StreamUse(place, stream).stream(); }
  size_t count_of(size_t param) const { return params[param].count(); }
  template <class Function, class... Arguments>
  bool call(const Function& function, Arguments... arguments) {
    return with_allocator_error(allocator, [&] { return Handle::call(function, arguments...); });
  }
  // Drops the handle, and raises the failure of a save in the background.
  void close();

  Place place;
  // The parameters, without their data.
  std::vector<Param> params;
  ParamIndices indices;
  // Set while weights lie in memory that sw_engine_gather_end frees. Their arrays share it.
  std::shared_ptr<std::shared_ptr<sw_engine>> scope;
  int stage = 0;
  std::shared_ptr<Callbacks<sw_allocator>> allocator;
};

// A method of an engine that takes nothing but a stream.
template <auto kFunction>
void on_stream(Engine& engine, const AnyStream& stream) {
  engine.call(kFunction, engine.raw_stream(stream));
}

inline sw_clipping to_clipping(std::optional<double> max_norm, std::optional<double> max_value) {
  require(max_norm != 0.0 && max_value != 0.0, "a limit for clipping must be above 0, or None");
  return {sizeof(sw_clipping), max_norm.value_or(0), max_value.value_or(0)};
}

void bind_comm(nb::module_& module);
void bind_collectives(nb::class_<Communicator>& type);
void bind_messages(nb::module_& module, nb::class_<Communicator>& type);
void bind_optimizers(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_param(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_passes(nb::class_<Engine>& type);
void bind_steps(nb::module_& module, nb::class_<Engine>& type);
void bind_state(nb::class_<Engine>& type);
void bind_insight(nb::module_& module, nb::class_<Engine>& type);
void bind_saving(nb::module_& module, nb::class_<Engine>& type);
void bind_checkpoint(nb::module_& module);
void bind_sampler(nb::module_& module);
void bind_rpc(nb::module_& module);

}  // namespace shardwise::python
