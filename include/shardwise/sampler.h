/* Samplers: which samples of a data set each rank takes. They need no communicator.
 *
 * An epoch is an order of the samples, dealt out to the ranks like cards. */
#ifndef SHARDWISE_SAMPLER_H_
#define SHARDWISE_SAMPLER_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_sampler sw_sampler;

typedef enum sw_shuffle {
  SW_SHUFFLE_NONE = 0,
  /** That of PyTorch's `DistributedSampler`. It takes 4 bytes for each sample, and from 214,748,364
   *  samples on 8. */
  SW_SHUFFLE_TORCH = 1,
  /** Constant memory, and any position in constant time. */
  SW_SHUFFLE_STATELESS = 2,
  SW_SHUFFLE_32_BITS = 0x7FFFFFFF
} sw_shuffle;

/** What to do when the samples do not divide evenly among the ranks. */
typedef enum sw_remainder {
  /** Repeats the first samples, as `DistributedSampler` does. */
  SW_REMAINDER_PAD = 0,
  /** Drops the last ones, as its `drop_last` does. */
  SW_REMAINDER_DROP = 1,
  /** Unrepeated: gives each sample once, so that the first ranks get one more than the others,
   *  which may get none. See `sw_engine_next_batch`. */
  SW_REMAINDER_UNEVEN = 2,
  SW_REMAINDER_32_BITS = 0x7FFFFFFF
} sw_remainder;

typedef struct sw_sampler_options {
  size_t struct_size;
  sw_shuffle shuffle;
  sw_remainder remainder;
  /** The same on every rank. */
  uint64_t seed;
  size_t batch_size;
  /** Leaves out a rank's last batch if it is short. */
  int32_t drop_last_batch;
  int32_t reserved; /**< 0. */
} sw_sampler_options;

#define SW_SAMPLER_OPTIONS_INIT \
  { sizeof(sw_sampler_options), SW_SHUFFLE_TORCH, SW_REMAINDER_PAD, 0, 1, 0, 0 }

/** A sampler for one of `size` ranks over the indices below `samples` (at most 2^62), at epoch 0.
 */
SW_API sw_status sw_sampler_create(size_t samples, int rank, int size,
                                   const sw_sampler_options* options, sw_sampler** sampler);

SW_API void sw_sampler_destroy(sw_sampler* sampler);

/** Starts an epoch, each of which has its own shuffle. For the current one, it goes back to where
 *  that started or was resumed. */
SW_API sw_status sw_sampler_set_epoch(sw_sampler* sampler, uint64_t epoch);

/** Makes a copy of `sequence` this epoch's samples, in place of the indices below `samples`. From
 *  then on each epoch needs one.
 *
 *  With a communicator it is collective and blocking, and all ranks take rank 0's sequence. With
 *  `NULL`, they must pass the same one. */
SW_API sw_status sw_sampler_wrap(sw_sampler* sampler, const int64_t* sequence, size_t count,
                                 sw_comm* comm);

/** Of this epoch, or of what is left of it if it was resumed. Rank 0 is always the longest. */
typedef struct sw_sampler_lengths {
  size_t struct_size;
  size_t samples;
  size_t batches;
  size_t longest_samples;
  size_t longest_batches;
  /** By `sw_sampler_next_batch`. These are the batches from 0 on. */
  size_t batches_handed_out;
} sw_sampler_lengths;

#define SW_SAMPLER_LENGTHS_INIT \
  { sizeof(sw_sampler_lengths), 0, 0, 0, 0, 0 }

SW_API sw_status sw_sampler_measure(const sw_sampler* sampler, sw_sampler_lengths* lengths);

/** Copies `count` of this rank's indices, from position `first` on. */
SW_API sw_status sw_sampler_indices(sw_sampler* sampler, size_t first, size_t count,
                                    int64_t* indices);

/** Copies a batch to `indices`, which has room for `batch_size`, and its size to `*count`. */
SW_API sw_status sw_sampler_batch(sw_sampler* sampler, size_t batch, int64_t* indices,
                                  size_t* count);

/** The same for the first batch that it has not handed out. `*count` is 0 when none is left. */
SW_API sw_status sw_sampler_next_batch(sw_sampler* sampler, int64_t* indices, size_t* count);

/** A place in an epoch, the same for all ranks. Store its bytes as they are: it
 *  never grows, and no shuffle ever changes. */
typedef struct sw_sampler_state {
  uint64_t struct_size;
  uint64_t epoch;
  /** How much of the epoch's order all ranks together have consumed. */
  uint64_t position;
  uint64_t samples;
  uint64_t seed;
  uint64_t shuffle;
  /** A checksum of the wrapped sequence, or 0. */
  uint64_t sequence;
} sw_sampler_state;

#define SW_SAMPLER_STATE_INIT \
  { sizeof(sw_sampler_state), 0, 0, 0, 0, 0, 0 }

/** The state after each rank has consumed `batches` of its batches of `epoch`, or all that it has.
 *  Count those that were trained on, not those that a loader has read ahead. `epoch` is the current
 *  one or, since a loader may have moved on, the one that was set before it. */
SW_API sw_status sw_sampler_save(const sw_sampler* sampler, uint64_t epoch, size_t batches,
                                 sw_sampler_state* state);

/** Goes to that epoch and deals out the rest of it, to any number of ranks and in batches of any
 *  size. The samples, the seed, the shuffle and a wrapped sequence must be what they were. */
SW_API sw_status sw_sampler_resume(sw_sampler* sampler, const sw_sampler_state* state);

/** Puts per-sample results in the order of the data set. Each rank has `count` of them, of
 *  `bytes_each`, for the samples `indices`. Every rank whose `ordered` is not `NULL` gets there the
 *  results for the indices below `samples`; of a repeated one, the lowest rank's first.
 *
 *  If `missing` is `NULL` on such a rank, a sample without a result is an error on all. Otherwise
 *  its place is left as it is, and `*missing` counts those. Collective and blocking, on host memory
 *  whatever the device. */
SW_API sw_status sw_gather_results(const int64_t* indices, const void* results, size_t count,
                                   size_t bytes_each, void* ordered, size_t samples,
                                   size_t* missing, sw_comm* comm);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SAMPLER_H_ */
