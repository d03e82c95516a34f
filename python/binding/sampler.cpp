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

Indices batch_at(Sampler& sampler, size_t batch) { return sampler.batch(sw_sampler_batch, batch); }

Indices hand_out_batch(Sampler& sampler) { return sampler.batch(sw_sampler_next_batch); }

void wrap_sequence(Sampler& sampler, const Indices& sequence, Communicator* comm) {
  const CommUse use(comm);
  sampler.call(sw_sampler_wrap, sequence.data(), sequence.size(), use.get());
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

void bind_lengths(nb::module_& module) {
  using Lengths = sw_sampler_lengths;
  nb::class_<Lengths> type(module, "Lengths",
                           "The lengths of a sampler's epoch, or of the rest of a resumed one.");
  type.def_ro("samples", &Lengths::samples, "The number of this rank's samples.");
  type.def_ro("batches", &Lengths::batches, "The number of this rank's batches.");
  type.def_ro("longest_samples", &Lengths::longest_samples, "The most samples that any rank has.");
  type.def_ro("longest_batches", &Lengths::longest_batches, "The most batches that any rank has.");
  type.def_ro("batches_handed_out", &Lengths::batches_handed_out,
              "How many batches `Sampler.next_batch` has returned.");
  def_repr(type,
           {"samples", "batches", "longest_samples", "longest_batches", "batches_handed_out"});
}

}  // namespace

void bind_sampler(nb::module_& module) {
  bind_lengths(module);
  nb::class_<Sampler> type(module, "Sampler", R"(
Chooses the samples of a data set that one rank takes in each epoch. It needs no other rank.

Args:
    samples: The number of samples in the data set.
    rank: The rank that it chooses for.
    size: The number of ranks.
    shuffle: "torch" gives the order of PyTorch's `DistributedSampler`, "stateless" shuffles in
        constant memory, and "none" keeps the order.
    remainder: What to do when the samples do not divide evenly among the ranks. "pad" repeats the
        first ones, "drop" leaves out the last ones, and "uneven" gives the first ranks one more.
    seed: The seed of the shuffle, which is the same on every rank.
    batch_size: The number of samples in one of this rank's batches.
    drop_last_batch: Leaves out this rank's last batch if it is short.)");
  type.def("__init__", create_sampler, "samples"_a, "rank"_a, "size"_a, nb::kw_only(),
           "shuffle"_a = "torch", "remainder"_a = "pad", "seed"_a = 0, "batch_size"_a = 1,
           "drop_last_batch"_a = false);
  type.def_prop_ro("lengths", &Sampler::lengths, nb::rv_policy::move,
                   "The numbers of samples and batches in this epoch.");
  type.def("set_epoch", forwarding<sw_sampler_set_epoch, Sampler, uint64_t>, "epoch"_a, R"(
Starts an epoch, each of which has its own shuffle. A new sampler is at epoch 0.

Args:
    epoch: Its number. For the current epoch, the sampler goes back to where that started or was
        resumed.)");
  type.def("wrap", wrap_sequence, "sequence"_a, "comm"_a = nb::none(), R"(
Deals out a sequence of your own in this epoch. With `comm`, every rank must call it.

From then on each epoch needs a sequence.

Args:
    sequence: The indices that take the place of `range(samples)`.
    comm: The ranks, which then all take rank 0's sequence. Without it, all pass the same one.)");
  type.def("indices", indices, "first"_a = 0, "count"_a = nb::none(), R"(
Lists this rank's samples in this epoch.

Args:
    first: The position among them to start at.
    count: The most to list. By default it lists all the rest.

Returns:
    Their indices in the data set.)");
  type.def("batch", batch_at, "batch"_a, R"(
Lists the samples of any one of this rank's batches.

Args:
    batch: The batch's number, which is below `lengths.batches`.

Returns:
    Their indices in the data set.)");
  type.def("next_batch", hand_out_batch, R"(
Hands out this rank's next batch.

Returns:
    The indices of its samples, or an empty list if no batch is left.)");
  type.def("save", save_state, "epoch"_a, "batches"_a, R"(
Describes a position in an epoch, to resume from later.

Args:
    epoch: The current epoch, or the one that was set before it.
    batches: How many batches each rank has trained on. Those that were only read do not count.

Returns:
    The state for `resume`, which is the same on all ranks.)");
  type.def("resume", resume, "state"_a, R"(
Goes to a saved position, and deals out the rest of that epoch.

The number of ranks and the batch size may have changed. The samples, the seed, the shuffle and a
wrapped sequence must be what they were.

Args:
    state: What `save` has returned.)");

  module.def("gather_results", gather_results, "comm"_a, "indices"_a, "results"_a,
             "ordered"_a.none(), nb::kw_only(), "samples"_a = nb::none(), "allow_missing"_a = false,
             R"(
Puts the ranks' results for their samples in the order of the data set. Every rank must call it.

The arrays are on the host, whatever the communicator's device. A sample that was repeated gets the
first result of the lowest rank that has one.

Args:
    comm: The ranks.
    indices: The indices of this rank's samples.
    results: An array with a row for each of those indices.
    ordered: The array to fill, with a row for each sample. A rank that needs none passes None.
    samples: The number of samples in the data set. Only a rank without `ordered` must give it.
    allow_missing: Leaves the row of a sample that has no result as it is. By default such a sample
        is an error on all ranks.

Returns:
    How many rows of `ordered` got no result.)");
}

}  // namespace shardwise::python
