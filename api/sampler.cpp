#include "api/boundary.hpp"
#include "samplers/distributed_sampler.hpp"

using namespace shardwise;

struct sw_sampler : DistributedSampler {
  using DistributedSampler::DistributedSampler;
};

sw_status sw_sampler_create(size_t samples, int rank, int size, const sw_sampler_options* options,
                            sw_sampler** sampler) {
  return guarded([&] {
    sw_sampler*& result = cleared(sampler, "sampler");
    const sw_sampler_options o = with_defaults(options, SW_SAMPLER_OPTIONS_INIT, "options");
    result = new sw_sampler(samples, rank, size, {o.shuffle != 0, o.drop_last != 0, o.seed});
  });
}

void sw_sampler_destroy(sw_sampler* sampler) { delete sampler; }

sw_status sw_sampler_set_epoch(sw_sampler* sampler, uint64_t epoch) {
  return guarded([&] { deref(sampler, "sampler").set_epoch(epoch); });
}

size_t sw_sampler_length(const sw_sampler* sampler) {
  return sampler != nullptr ? sampler->length() : 0;
}

sw_status sw_sampler_indices(sw_sampler* sampler, size_t first, size_t count, int64_t* indices) {
  return guarded([&] {
    require(count == 0 || indices != nullptr, "indices is NULL");
    deref(sampler, "sampler").indices(first, {indices, count});
  });
}
