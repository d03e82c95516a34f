// The forward and backward passes of shardwise.Engine.
#include <nanobind/stl/pair.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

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

void release(Engine& engine, size_t unit, bool backward, const AnyStream& stream) {
  engine.call(sw_engine_release, unit, backward ? SW_BACKWARD : SW_FORWARD,
              engine.raw_stream(stream));
}

std::pair<size_t, size_t> locate(Engine& engine, const ParamKey& key) {
  std::pair<size_t, size_t> place;
  check(sw_engine_locate(engine.shared().get(), engine.index_of(key), &place.first, &place.second));
  return place;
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

// Returns a byte for each of the engine's parameters, which is 1 for those that are listed.
std::vector<uint8_t> flags_of(const Engine& engine, const std::vector<ParamKey>& keys) {
  std::vector<uint8_t> flags(engine.params.size());
  for (const ParamKey& key : keys) flags[engine.index_of(key)] = 1;
  return flags;
}

std::vector<size_t> find_used(Engine& engine, const std::vector<ParamKey>& keys,
                              const AnyStream& stream) {
  std::vector<uint8_t> flags = flags_of(engine, keys);
  engine.call(sw_engine_find_used, flags.data(), engine.raw_stream(stream));
  std::vector<size_t> used;
  for (const ParamKey& key : keys) {
    if (const size_t param = engine.index_of(key); flags[param] != 0) used.push_back(param);
  }
  return used;
}

void edit_grads(Engine& engine, const std::optional<std::vector<ParamKey>>& used,
                const AnyStream& stream) {
  const std::vector<uint8_t> flags = used ? flags_of(engine, *used) : std::vector<uint8_t>();
  engine.call(sw_engine_edit_grads, used ? flags.data() : nullptr, engine.raw_stream(stream));
}

void grad_norms(Engine& engine, const Array& out, const AnyStream& stream) {
  const StreamUse work(engine.place, stream);
  const Buffer buffer = work.write(out, "out").of(SW_F64, engine.params.size());
  engine.call(sw_engine_grad_norms, static_cast<double*>(buffer.data), work.stream());
}

size_t grad_bucket(Engine& engine, const ParamKey& key) {
  size_t bucket = 0;
  engine.call(sw_engine_grad_bucket, engine.index_of(key), &bucket);
  return bucket;
}

std::vector<size_t> grad_order(Engine& engine) {
  std::vector<size_t> order(engine.params.size());
  engine.call(sw_engine_grad_order, order.data());
  return order;
}

bool has_missed_pass(Engine& engine, uint64_t position) {
  int missed = 0;
  engine.call(sw_engine_has_missed_pass, position, &missed);
  return missed != 0;
}

bool next_batch(Engine& engine, bool has_batch) {
  int any = 0;
  engine.call(sw_engine_next_batch, has_batch, &any);
  return any != 0;
}

template <auto kFunction>
void on_param(Engine& engine, const ParamKey& key, const AnyStream& stream) {
  engine.call(kFunction, engine.index_of(key), engine.raw_stream(stream));
}

void bind_units(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  type.def("acquire", acquire, "unit"_a, nb::kw_only(), "backward"_a = false, "into"_a = nb::none(),
           stream, R"(
Makes a unit's weights whole until the matching `release`. Acquires may nest and repeat.

Only stage 3 needs it. It needs no other rank, unless the GPUs that share the shards are on several
machines or cannot map each other's memory. Those ranks must make the same acquires and releases.

Args:
    unit: The unit's number.
    backward: Whether the backward pass will use it.
    into: At stage 3, an array of uint8 to gather the weights in, of the size that `locate` gives.
        By default they are in the engine's memory.
    stream: The stream whose work will use the weights.

Returns:
    At stage 3, the unit's bytes, in which `locate` finds a parameter. At other stages, None.)");
  type.def("release", release, "unit"_a, nb::kw_only(), "backward"_a = false, stream, R"(
Gives back a unit that was acquired.

At stage 3 the last release frees the unit's whole weights, and the last one of the backward pass
lets its gradients be reduced.

Args:
    unit: The unit's number.
    backward: The value that `acquire` was given.
    stream: The stream whose work has used the weights.)");
  type.def("locate", locate, "param"_a, R"(
Tells where a parameter lies among its unit's bytes, at stage 3.

Args:
    param: The parameter's name or index.

Returns:
    Its offset in the unit and the unit's size, both in bytes.)");
  type.def("sync_buffers", on_stream<sw_engine_sync_buffers>, nb::kw_only(), stream, R"(
Gives each parameter with the role "buffer" rank 0's values. Every rank must call it.

Args:
    stream: The stream that orders the work.)");
}

void bind_gradients(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  type.def("grad_buffer", grad_buffer, "param"_a, nb::kw_only(), "zero"_a = true, stream, R"(
Lends the buffer of a parameter's gradient, so that the backward pass can write to it directly.

The loan ends with `grad_ready` or with the pass. At stage 3 the parameter's unit must be acquired
for the backward pass, and the loan ends with its release too.

Args:
    param: The parameter's name or index.
    zero: Zeroes a buffer that has no gradient yet, so that adding to it is always right.
    stream: The stream whose work will write to the buffer.

Returns:
    The buffer, and True if you must add to it or False if you must overwrite every element.)");
  type.def("add_grad", add_grad, "param"_a, "grad"_a, nb::kw_only(), stream, R"(
Adds an array to a parameter's gradient on this rank.

Args:
    param: The parameter's name or index.
    grad: As many elements as the parameter has, of float32, bfloat16 or float16.
    stream: The stream that orders the work.)");
  type.def("add_grads", add_grads, "grads"_a, nb::kw_only(), "ready"_a = false, stream, R"(
Adds arrays to the gradients of several parameters, with one launch for each bucket.

Args:
    grads: Pairs of a parameter's name or index and its gradient. A gradient of None adds nothing.
    ready: Also calls `grad_ready` for each of these parameters.
    stream: The stream that orders the work.)");
  type.def("grad_bucket", grad_bucket, "param"_a, R"(
Tells which gradients are reduced together, and so are best given to one `add_grads`.

Args:
    param: The parameter's name or index.

Returns:
    The number of its bucket. At stage 3 that is its unit.)");
  type.def("grad_ready", on_param<sw_engine_grad_ready>, "param"_a, nb::kw_only(), stream, R"(
Declares a gradient complete, so that it can be reduced while the backward pass goes on.

Ranks may report their parameters in different orders. A tied parameter needs it under each name.

Args:
    param: The parameter's name or index.
    stream: The stream whose work completes the gradient.)");
  type.def("backward_end", on_stream<sw_engine_backward_end>, nb::kw_only(), stream, R"(
Ends a backward pass, and reduces the gradients that are left. Every rank must call it.

A gradient that this rank has not given counts as zero. A parameter for which no rank gives any is
left out of the step.

Args:
    stream: The stream that orders the work.)");
  type.def("grad_order", grad_order, R"(
Gives the order of the first pass's gradients, for the `grad_order` of a later engine.

Returns:
    Every parameter's index, in the same order on all ranks.)");
  type.def("set_sync", forwarding<sw_engine_set_sync, Engine, bool>, "sync"_a, R"(
Sets whether backward passes reduce their gradients. Every rank must call it, between passes.

Args:
    sync: With False, passes add to whole float32 gradients on this rank. A pass with True, which
        may be empty, must then come before the step.)");
  type.def("add_weight", forwarding<sw_engine_add_weight, Engine, double>, "weight"_a, R"(
Adds to the count that a `weighted` engine divides this step's summed gradient by.

A step whose total over all passes and ranks is zero is skipped.

Args:
    weight: The number of samples or tokens that this rank's loss was summed over.)");
}

// The calls that read or change gradients between passes.
void bind_sums(nb::class_<Engine>& type) {
  const auto stream = "stream"_a = nb::none();
  type.def("find_used", find_used, "params"_a, nb::kw_only(), stream, R"(
Finds the parameters that have had a gradient on any rank in this step. Every rank must call it.

Args:
    params: The names or indices of the parameters to ask about.
    stream: The stream that orders the work.

Returns:
    The indices of those that have had one, in the order of `params`.)");
  type.def("grad_norms", grad_norms, "out"_a, nb::kw_only(), stream, R"(
Stores the norm of each parameter's summed gradient, "grad/sum". It needs no other rank.

The norms are as of the last pass that reduced, or the last `norm`.

Args:
    out: An array of float64 on the engine's device, with an element for each parameter.
    stream: The stream that orders the work.)");
  type.def("edit_grads", edit_grads, "used"_a = nb::none(), nb::kw_only(), stream, R"(
Allows writes to the shards of "grad/sum" until the next pass or norm. Every rank must call it.

Every replica must write the same, and no rank may `read` that tensor until all have written.

Args:
    used: The names or indices of all parameters that are to count as having had a gradient on this
        rank. By default that stays as it is.
    stream: The stream whose work will write to the shards.)");
  type.def("drop_grad", on_param<sw_engine_drop_grad>, "param"_a, nb::kw_only(), stream, R"(
Forgets what this rank has given for a parameter since `set_sync(False)`, between passes.

Args:
    param: The parameter's name or index.
    stream: The stream that orders the work.)");
  type.def("free_grads", on_stream<sw_engine_free_grads>, nb::kw_only(), stream, R"(
Declares that this rank is done with the last step's gradients. It needs no other rank.

At stage 3 on the host, the activations may then get their memory. This rank may not read or edit
"grad/sum" again until a pass has reduced.

Args:
    stream: The stream that orders the work.)");
}

// The calls for ranks that make different numbers of passes.
void bind_uneven_passes(nb::class_<Engine>& type) {
  type.def("next_batch", next_batch, "has_batch"_a, R"(
Tells whether any rank still has a batch, for uneven inputs. Every rank must call it before each.

A rank without a batch goes on calling `backward_end` and `step` with the others, and its gradients
are discarded.

Args:
    has_batch: Whether this rank has one.

Returns:
    False once no rank has one.)");
  type.def("end_batches", forwarding<sw_engine_end_batches, Engine>,
           "Stops the discarding that `next_batch` began, for a loop that is left early.");
  type.def("announce_pass", forwarding<sw_engine_announce_pass, Engine, uint64_t>, "position"_a, R"(
Lets the other ranks see that this one begins a backward pass. It waits for no other rank.

It is for programs in which one rank's forward pass may fail while the others go on. Each rank calls
it before each pass that reduces, so that `has_missed_pass` can answer.

Args:
    position: How far the program has come, such as its count of collectives. Ranks count alike.)");
  type.def("has_missed_pass", has_missed_pass, "position"_a, R"(
Tells whether another rank has announced a pass that this one has not. It is not collective.

Args:
    position: How far this rank has come. Only passes before that position count.

Returns:
    True if this rank must now announce and end a pass too, which may be empty.)");
}

}  // namespace

void bind_passes(nb::class_<Engine>& type) {
  bind_units(type);
  bind_gradients(type);
  bind_sums(type);
  bind_uneven_passes(type);
}

}  // namespace shardwise::python
