// shardwise.Param.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

constexpr auto kRoles = {"trained", "frozen", "buffer", "frozen_with_master"};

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

}  // namespace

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

void bind_param(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<Param> type(module, "Param", R"(
Describes one parameter of an `Engine`.

Give either `data`, or a `shape` and perhaps a `dtype`. With all three, `data` is the parameter's
bytes as uint8, for a type that your framework lacks.

Args:
    name: A name that is not empty and that no other parameter has. Checkpoints store it.
    data: The initial values, of which only rank 0's are read. By default they are zeros.
    shape: The shape. By default it is that of `data`.
    dtype: The type's name, as PyTorch spells it. By default it is that of `data`, or "float32".
        A trained parameter is "float32", "bfloat16" or "float16".
    group: The index of its optimizer in the engine's `groups`.
    unit: The piece of the model that uses it. Stage 3 gathers a unit at a time. Number the units
        from 0 in the order of the forward pass.
    tied_to: The name of an earlier parameter that is the same tensor. Their gradients add up.
    role: A "trained" parameter has a gradient and optimizer state, and a "frozen" one has neither.
        "frozen_with_master" also keeps the float32 values that 16-bit weights were rounded from.
        A "buffer" is a tensor that the model itself changes, such as a running mean. It is not
        sharded, and stays in `data`.)");
  type.def("__init__", create_param, "name"_a, "data"_a = none, nb::kw_only(), "shape"_a = none,
           "dtype"_a = none, "group"_a = 0, "unit"_a = 0, "tied_to"_a = none, "role"_a = "trained");
  type.def_ro("name", &Param::name, "The parameter's name.");
  type.def_ro("shape", &Param::shape, "The shape of the whole tensor.");
  type.def_prop_ro(
      "dtype", [](const Param& param) { return name_of(param.dtype); },
      "The name of the weights' type.");
  type.def_ro("group", &Param::group, "The index of its optimizer in the engine's `groups`.");
  type.def_ro("unit", &Param::unit,
              "The number of its unit. A checkpoint's parameters all have 0.");
  type.def_ro("tied_to", &Param::tied_to,
              "The earlier parameter that is the same tensor, or None.");
  type.def_prop_ro(
      "role", [](const Param& param) { return kRoles.begin()[param.role]; },
      R"(One of "trained", "frozen", "frozen_with_master" and "buffer".)");
  def_repr(type, {"name", "shape", "dtype", "group", "unit", "tied_to", "role"});
}

}  // namespace shardwise::python
