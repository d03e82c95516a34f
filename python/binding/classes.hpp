// The classes that more than one part of the module knows, and the parts.
#pragma once

#include <unordered_map>

#include "python/binding/arrays.hpp"

namespace shardwise::python {

struct Communicator : Handle<sw_comm> {
  Communicator(sw_comm* raw, Needs transport);

  // The caller's transport, which all that is made from the communicator needs too.
  Needs needs;
  int rank;
  int size;
  Place place;
};

// An optional communicator for the time of a call.
class CommUse {
 public:
  explicit CommUse(Communicator* comm) {
    if (comm != nullptr) use_.emplace(*comm);
  }
  sw_comm* get() const { return use_ ? use_->get() : nullptr; }

 private:
  std::optional<Handle<sw_comm>::Use> use_;
};

// As sw_param.
struct Param {
  size_t count() const;
  // It points into this one.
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

// A Python store, transport or allocator as the C API's callbacks, which live as long as this.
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

// Makes a call, and raises what the allocator has if that is why it failed. There may be none.
template <class Call>
bool explained_by(const std::shared_ptr<Callbacks<sw_allocator>>& allocator, const Call& call) {
  try {
    return call();
  } catch (const nb::python_error&) {
    if (!allocator || !allocator->raised) throw;
    std::rethrow_exception(std::exchange(allocator->raised, nullptr));
  }
}

// A parameter's index or name.
using ParamKey = std::variant<size_t, std::string>;

struct Engine : Handle<sw_engine> {
  size_t index_of(const ParamKey& key) const;
  std::vector<size_t> shape_of(size_t param) const {
    return {params[param].shape.begin(), params[param].shape.end()};
  }
  size_t count_of(size_t param) const { return params[param].count(); }
  template <class Function, class... Arguments>
  bool call(const Function& function, Arguments... arguments) {
    return explained_by(allocator, [&] { return Handle::call(function, arguments...); });
  }
  // Reports a save in the background that has failed.
  void close();

  Place place;
  // Without their data.
  std::vector<Param> params;
  std::unordered_map<std::string, size_t> indices;
  // Set while weights lie in memory that sw_engine_gather_end frees. Their arrays share it.
  std::shared_ptr<std::shared_ptr<sw_engine>> scope;
  int stage = 0;
  std::shared_ptr<Callbacks<sw_allocator>> allocator;
};

inline sw_clipping to_clipping(std::optional<double> max_norm, std::optional<double> max_value) {
  require(max_norm != 0.0 && max_value != 0.0, "a limit for clipping must be above 0, or None");
  return {sizeof(sw_clipping), max_norm.value_or(0), max_value.value_or(0)};
}

void bind_comm(nb::module_& module);
void bind_kernels(nb::module_& module);
nb::class_<Engine> bind_engine(nb::module_& module);
void bind_state(nb::module_& module, nb::class_<Engine>& engine);
void bind_checkpoint(nb::module_& module, nb::class_<Engine>& engine);
void bind_sampler(nb::module_& module);
void bind_rpc(nb::module_& module);

}  // namespace shardwise::python
