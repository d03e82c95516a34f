// The C API for samplers, and for gathering their results.
#include "samplers/sampler.hpp"

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/results.hpp"
#include "core/host/cores.hpp"

using namespace shardwise;

struct sw_sampler : Sampler {
  using Sampler::Sampler;
};

sw_status sw_sampler_create(size_t samples, int rank, int size, const sw_sampler_options* options,
                            sw_sampler** sampler) {
  return guarded([&] {
    sw_sampler*& result = cleared(sampler, "sampler");
    const sw_sampler_options o = with_defaults(options, SW_SAMPLER_OPTIONS_INIT, "options");
    result = new sw_sampler(samples, rank, size,
                            {to_enum<ShuffleKind>(o.shuffle, SW_SHUFFLE_STATELESS, "sw_shuffle"),
                             to_enum<Remainder>(o.remainder, SW_REMAINDER_UNEVEN, "sw_remainder"),
                             o.seed, o.batch_size, o.drop_last_batch != 0});
  });
}

void sw_sampler_destroy(sw_sampler* sampler) { delete sampler; }

sw_status sw_sampler_set_epoch(sw_sampler* sampler, uint64_t epoch) {
  return guarded([&] { deref(sampler, "sampler").set_epoch(epoch); });
}

sw_status sw_sampler_wrap(sw_sampler* sampler, const int64_t* sequence, size_t count,
                          sw_comm* comm) {
  return guarded([&] {
    constexpr const char* kCall = "sw_sampler_wrap";
    // With a communicator, every rank takes rank 0's sequence.
    const size_t length = aligned(comm, "comm") ? comm->share(count, kCall)[0] : count;
    std::vector<int64_t> copy;
    const auto prepare = [&] {
      deref(sampler, "sampler");
      if (times(length, sizeof(int64_t)) > machine_memory()) throw std::bad_alloc();
      if (comm != nullptr && comm->rank() != 0) return copy.resize(length);
      if (count > 0) deref(sequence, "sequence");
      copy.assign(sequence, sequence + count);
    };
    if (comm == nullptr) {
      prepare();
    } else {
      comm->all_or_none(kCall, prepare);
      comm->run_on_host(broadcast_in_place({copy.data(), length, Dtype::kI64}, 0, kCall));
    }
    sampler->wrap(std::move(copy));
  });
}

sw_status sw_sampler_measure(const sw_sampler* sampler, sw_sampler_lengths* lengths) {
  return guarded([&] {
    checked(lengths, "lengths");
    const Sampler& s = deref(sampler, "sampler");
    fill_in(lengths, {0, s.length(s.rank()), s.batch_count(s.rank()), s.length(0), s.batch_count(0),
                      s.handed_out()});
  });
}

sw_status sw_sampler_indices(sw_sampler* sampler, size_t first, size_t count, int64_t* indices) {
  return guarded(
      [&] { deref(sampler, "sampler").indices(first, count, aligned(indices, "indices")); });
}

sw_status sw_sampler_batch(sw_sampler* sampler, size_t batch, int64_t* indices, size_t* count) {
  return guarded([&] {
    deref(count, "count") = 0;
    *count = deref(sampler, "sampler").batch(batch, aligned(indices, "indices"));
  });
}

sw_status sw_sampler_next_batch(sw_sampler* sampler, int64_t* indices, size_t* count) {
  return guarded([&] {
    deref(count, "count") = 0;
    *count = deref(sampler, "sampler").next_batch(aligned(indices, "indices"));
  });
}

sw_status sw_sampler_save(const sw_sampler* sampler, uint64_t epoch, size_t batches,
                          sw_sampler_state* state) {
  return guarded([&] {
    checked(state, "state");
    const Sampler::State s = deref(sampler, "sampler").save(epoch, batches);
    fill_in(state, {0, s.epoch, s.position, s.samples, s.seed, s.shuffle, s.sequence});
  });
}

sw_status sw_sampler_resume(sw_sampler* sampler, const sw_sampler_state* state) {
  return guarded([&] {
    const sw_sampler_state s = checked(state, "state");
    deref(sampler, "sampler")
        .resume({s.epoch, s.position, s.samples, s.seed, s.shuffle, s.sequence});
  });
}

sw_status sw_gather_results(const int64_t* indices, const void* results, size_t count,
                            size_t bytes_each, void* ordered, size_t samples, size_t* missing,
                            sw_comm* comm) {
  return guarded([&] {
    const size_t missing_count = gather_results(
        deref(comm, "comm"), {aligned(indices, "indices"), results, count, bytes_each, ordered,
                              samples, aligned(missing, "missing") != nullptr});
    if (missing != nullptr) *missing = missing_count;
  });
}
