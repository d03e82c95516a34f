// shardwise.Sampler, and putting results back in order.
#include <nanobind/stl/map.h>

#include <array>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using Indices = std::vector<int64_t>;
using State = std::map<std::string, uint64_t>;

struct Sampler : Handle<sw_sampler> {
  sw_sampler_lengths lengths() {
    sw_sampler_lengths result = SW_SAMPLER_LENGTHS_INIT;
    call(sw_sampler_measure, &result);
    return result;
  }

  // Returns the batch that `function(sampler, arguments..., indices, &count)` writes.
  template <class Function, class... Arguments>
  Indices batch(Function function, Arguments... arguments) {
    Indices indices(std::min(batch_size, lengths().samples) + 1);
    size_t count = 0;
    call(function, arguments..., indices.data(), &count);
    indices.resize(count);
    return indices;
  }

  size_t batch_size;
};

struct Field {
  const char* name;
  uint64_t sw_sampler_state::*member;
};
constexpr std::array<Field, 6> kFields = {{{"epoch", &sw_sampler_state::epoch},
                                           {"position", &sw_sampler_state::position},
                                           {"samples", &sw_sampler_state::samples},
                                           {"seed", &sw_sampler_state::seed},
                                           {"shuffle", &sw_sampler_state::shuffle},
                                           {"sequence", &sw_sampler_state::sequence}}};

void create_sampler(Sampler* self, size_t samples, int rank, int size, const std::string& shuffle,
                    const std::string& remainder, uint64_t seed, size_t batch_size,
                    bool drop_last_batch) {
  const sw_sampler_options options{
      sizeof options,
      static_cast<sw_shuffle>(choose(shuffle, {"none", "torch", "stateless"}, "shuffle")),
      static_cast<sw_remainder>(choose(remainder, {"pad", "drop", "uneven"}, "remainder")),
      seed,
      batch_size,
      drop_last_batch,
      0};
  sw_sampler* raw = nullptr;
  check(sw_sampler_create(samples, rank, size, &options, &raw));
  new (self) Sampler{{raw, sw_sampler_destroy}, batch_size};
}

Indices indices(Sampler& sampler, size_t first, std::optional<size_t> count) {
  const size_t samples = sampler.lengths().samples;
  Indices result(std::min(count.value_or(SIZE_MAX), samples - std::min(first, samples)));
  sampler.call(sw_sampler_indices, first, result.size(), result.data());
  return result;
}

State save_state(Sampler& sampler, uint64_t epoch, size_t batches) {
  sw_sampler_state state = SW_SAMPLER_STATE_INIT;
  sampler.call(sw_sampler_save, epoch, batches, &state);
  State result;
  for (const Field& field : kFields) result[field.name] = state.*field.member;
  return result;
}

void resume(Sampler& sampler, const State& given) {
  sw_sampler_state state = SW_SAMPLER_STATE_INIT;
  for (const Field& field : kFields) {
    const auto found = given.find(field.name);
    if (found == given.end())
      fail(SW_ERROR_ARGUMENT, std::string("the state has no ") + field.name);
    state.*field.member = found->second;
  }
  sampler.call(sw_sampler_resume, &state);
}

size_t gather_results(Communicator& comm, const Indices& indices, const Array& results,
                      const std::optional<Array>& ordered, std::optional<size_t> given,
                      bool allow_missing) {
  const StreamUse on_host({}, {});
  const Buffer own = on_host.read(results, "results");
  const Buffer all = on_host.write(ordered, "ordered");
  require(own.array.ndim() > 0 && own.array.shape(0) == indices.size(),
          "results must have a row for each index");
  size_t row_bytes = own.array.itemsize();
  for (size_t axis = 1; axis < own.array.ndim(); ++axis) row_bytes *= own.array.shape(axis);
  require(ordered || given, "a rank without `ordered` must say how many `samples` there are");
  const size_t samples = given.value_or(ordered && all.array.ndim() > 0 ? all.array.shape(0) : 0);
  require(!ordered ||
              (all.array.dtype() == own.array.dtype() && all.array.nbytes() == samples * row_bytes),
          "ordered must have a row for each sample, like those of results");
  size_t missing = 0;
  comm.call([&](sw_comm* raw) {
    return sw_gather_results(indices.data(), own.data, indices.size(), row_bytes, all.data, samples,
                             allow_missing ? &missing : nullptr, raw);
  });
  return missing;
}

}  // namespace

void bind_sampler(nb::module_& module) {
  using Lengths = sw_sampler_lengths;
  nb::class_<Lengths>(module, "Lengths",
                      "The lengths of an epoch, or of the rest of a resumed one.")
      .def_ro("samples", &Lengths::samples)
      .def_ro("batches", &Lengths::batches)
      .def_ro("longest_samples", &Lengths::longest_samples)
      .def_ro("longest_batches", &Lengths::longest_batches)
      .def_ro("batches_handed_out", &Lengths::batches_handed_out);

  nb::class_<Sampler>(module, "Sampler", "Which samples of a data set one rank takes.")
      .def("__init__", create_sampler, "samples"_a, "rank"_a, "size"_a, nb::kw_only(),
           "shuffle"_a = "torch", "remainder"_a = "pad", "seed"_a = 0, "batch_size"_a = 1,
           "drop_last_batch"_a = false,
           "`shuffle` is none, torch or stateless. `remainder` is pad, drop or uneven.")
      .def_prop_ro("lengths", &Sampler::lengths, nb::rv_policy::move)
      .def("set_epoch", forwarding<sw_sampler_set_epoch, Sampler, uint64_t>, "epoch"_a)
      .def(
          "wrap",
          [](Sampler& s, const Indices& sequence, Communicator* comm) {
            const CommUse use(comm);
            s.call(sw_sampler_wrap, sequence.data(), sequence.size(), use.get());
          },
          "sequence"_a, "comm"_a = nb::none(),
          "Makes `sequence` this epoch's samples: with `comm`, rank 0's on all ranks.")
      .def("indices", indices, "first"_a = 0, "count"_a = nb::none(),
           "This rank's indices from a position on, at most `count` of them.")
      .def(
          "batch", [](Sampler& s, size_t batch) { return s.batch(sw_sampler_batch, batch); },
          "batch"_a)
      .def(
          "next_batch", [](Sampler& s) { return s.batch(sw_sampler_next_batch); },
          "The first batch that has not been handed out; empty when none is left.")
      .def("save", save_state, "epoch"_a, "batches"_a,
           "The state after each rank has consumed that many batches of the epoch.")
      .def("resume", resume, "state"_a, "Continues a saved epoch, on any number of ranks.");

  module.def(
      "gather_results", gather_results, "comm"_a, "indices"_a, "results"_a, "ordered"_a.none(),
      nb::kw_only(), "samples"_a = nb::none(), "allow_missing"_a = false,
      "Puts the ranks' rows of `results` in the order of the data set, on each rank that has\n"
      "an `ordered`, and returns how many samples had none. A rank without one gives the\n"
      "number of `samples`. Collective, on host memory.");
}

}  // namespace shardwise::python
