/* Samplers: which samples of a data set each rank takes. They need no communicator. */
#ifndef SHARDWISE_SAMPLER_H_
#define SHARDWISE_SAMPLER_H_

#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Gives, index for index, what PyTorch's `DistributedSampler` gives. */
typedef struct sw_sampler sw_sampler;

typedef struct sw_sampler_options {
  size_t struct_size;
  /** A shuffling sampler holds 8 bytes for each sample of the data set. */
  int32_t shuffle;
  /** Evens out the ranks by dropping the last samples, not by repeating the first ones. */
  int32_t drop_last;
  /** The same on every rank. */
  uint64_t seed;
} sw_sampler_options;

#define SW_SAMPLER_OPTIONS_INIT \
  { sizeof(sw_sampler_options), 1, 0, 0 }

/** A sampler for one of `size` ranks over the indices below `samples` (at most 2^62), at epoch 0.
 */
SW_API sw_status sw_sampler_create(size_t samples, int rank, int size,
                                   const sw_sampler_options* options, sw_sampler** sampler);

SW_API void sw_sampler_destroy(sw_sampler* sampler);

/** Each epoch has its own shuffle. */
SW_API sw_status sw_sampler_set_epoch(sw_sampler* sampler, uint64_t epoch);

/** How many indices this rank gets in an epoch; 0 for `NULL`. */
SW_API size_t sw_sampler_length(const sw_sampler* sampler);

/** Copies `count` of this rank's indices, from position `first` of the epoch on. */
SW_API sw_status sw_sampler_indices(sw_sampler* sampler, size_t first, size_t count,
                                    int64_t* indices);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SAMPLER_H_ */
