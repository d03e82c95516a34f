/**
 * @file
 * Samplers, which choose the samples of a data set that each rank takes.
 *
 * An epoch is an order of the samples, which are dealt out to the ranks in turn. A sampler needs no
 * communicator, and a call is collective only if it is given one.
 */
#ifndef SHARDWISE_SAMPLER_H_
#define SHARDWISE_SAMPLER_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A sampler, which gives one rank its indices for each epoch. */
typedef struct sw_sampler sw_sampler;

/** How the samples of an epoch are shuffled. */
typedef enum sw_shuffle {
  /** The samples keep their order. */
  SW_SHUFFLE_NONE = 0,
  /**
   * The order is that of PyTorch's `DistributedSampler`. It takes 4 bytes of memory for each
   * sample, or 8 bytes from 214,748,364 samples on.
   */
  SW_SHUFFLE_TORCH = 1,
  /** The shuffle takes constant memory, and finds any position in constant time. */
  SW_SHUFFLE_STATELESS = 2,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_SHUFFLE_32_BITS = 0x7FFFFFFF
} sw_shuffle;

/** What a sampler does when the samples do not divide evenly among the ranks. */
typedef enum sw_remainder {
  /** It repeats the first samples, as `DistributedSampler` does. */
  SW_REMAINDER_PAD = 0,
  /** It drops the last samples, as `DistributedSampler` does with `drop_last`. */
  SW_REMAINDER_DROP = 1,
  /**
   * It gives each sample exactly once. The first ranks then get one more sample than the others,
   * which may get none. See `sw_engine_next_batch()`.
   */
  SW_REMAINDER_UNEVEN = 2,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_REMAINDER_32_BITS = 0x7FFFFFFF
} sw_remainder;

/** The options of `sw_sampler_create()`. */
typedef struct sw_sampler_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** How each epoch is shuffled. Default: `SW_SHUFFLE_TORCH`. */
  sw_shuffle shuffle;
  /** What happens to samples that do not divide among the ranks. Default: `SW_REMAINDER_PAD`. */
  sw_remainder remainder;
  /** The seed of the shuffle, which must be the same on every rank. Default: 0. */
  uint64_t seed;
  /** The number of samples in one rank's batch. Default: 1. */
  size_t batch_size;
  /** If set, a rank's last batch is left out if it is short. Default: 0. */
  int32_t drop_last_batch;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_sampler_options;

/** Initializes an `sw_sampler_options` with the defaults. */
#define SW_SAMPLER_OPTIONS_INIT \
  { sizeof(sw_sampler_options), SW_SHUFFLE_TORCH, SW_REMAINDER_PAD, 0, 1, 0, 0 }

/**
 * Creates one rank's sampler, which starts at epoch 0.
 *
 * @param samples The size of the data set, at most 2^62. The sampler gives the indices below it.
 * @param rank The rank that the sampler is for.
 * @param size The number of ranks.
 * @param options The options, or `NULL` for the defaults.
 * @param[out] sampler Receives the sampler, which the caller frees with `sw_sampler_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_create(size_t samples, int rank, int size,
                                   const sw_sampler_options* options, sw_sampler** sampler);

/**
 * Frees a sampler.
 *
 * @param sampler The sampler, or `NULL`.
 */
SW_API void sw_sampler_destroy(sw_sampler* sampler);

/**
 * Starts an epoch. Each epoch has its own shuffle.
 *
 * @param sampler The sampler.
 * @param epoch The epoch. If it is the current one, the sampler goes back to where that epoch
 *     started or was resumed.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_set_epoch(sw_sampler* sampler, uint64_t epoch);

/**
 * Makes a sequence of the caller's this epoch's samples, in place of the indices below `samples`.
 *
 * From then on, each epoch needs a sequence.
 *
 * @param sampler The sampler.
 * @param sequence The indices, which the sampler copies.
 * @param count The number of indices.
 * @param comm With a communicator the call is collective and blocking, and all ranks take rank 0's
 *     sequence. With `NULL`, all ranks must pass the same sequence.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_wrap(sw_sampler* sampler, const int64_t* sequence, size_t count,
                                 sw_comm* comm);

/** The lengths of the current epoch, or of what is left of it if it was resumed. */
typedef struct sw_sampler_lengths {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The number of this rank's samples. */
  size_t samples;
  /** The number of this rank's batches. */
  size_t batches;
  /** The most samples that any rank has. Rank 0 always has that many. */
  size_t longest_samples;
  /** The most batches that any rank has. Rank 0 always has that many. */
  size_t longest_batches;
  /** How many batches `sw_sampler_next_batch()` has handed out. They are the batches from 0 on. */
  size_t batches_handed_out;
} sw_sampler_lengths;

/** Initializes an `sw_sampler_lengths` for `sw_sampler_measure()` to fill in. */
#define SW_SAMPLER_LENGTHS_INIT \
  { sizeof(sw_sampler_lengths), 0, 0, 0, 0, 0 }

/**
 * Gives the numbers of samples and batches in the current epoch.
 *
 * @param sampler The sampler.
 * @param[out] lengths Receives the numbers.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_measure(const sw_sampler* sampler, sw_sampler_lengths* lengths);

/**
 * Copies a range of this rank's indices for the current epoch.
 *
 * @param sampler The sampler.
 * @param first The position of the first index among this rank's indices.
 * @param count The number of indices.
 * @param[out] indices Receives `count` indices.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_indices(sw_sampler* sampler, size_t first, size_t count,
                                    int64_t* indices);

/**
 * Copies the indices of one of this rank's batches.
 *
 * @param sampler The sampler.
 * @param batch The number of the batch, counted from 0.
 * @param[out] indices Receives the indices. It must have room for `batch_size` of them.
 * @param[out] count Receives the size of the batch.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_batch(sw_sampler* sampler, size_t batch, int64_t* indices,
                                  size_t* count);

/**
 * Copies the indices of the first batch that this call has not yet handed out.
 *
 * @param sampler The sampler.
 * @param[out] indices Receives the indices. It must have room for `batch_size` of them.
 * @param[out] count Receives the size of the batch, or 0 if no batch is left.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_next_batch(sw_sampler* sampler, int64_t* indices, size_t* count);

/**
 * A place in an epoch, which is the same for all ranks.
 *
 * Store its bytes as they are. This struct will never grow, and no shuffle will ever change.
 */
typedef struct sw_sampler_state {
  /** The size of this struct, which its initializer sets. */
  uint64_t struct_size;
  /** The epoch. */
  uint64_t epoch;
  /** How much of the epoch's order all ranks together have consumed. */
  uint64_t position;
  /** The number of samples, which a resuming sampler must have too. */
  uint64_t samples;
  /** The seed of the shuffle. */
  uint64_t seed;
  /** The `sw_shuffle` that made the order. */
  uint64_t shuffle;
  /** A checksum of the sequence from `sw_sampler_wrap()`, or 0 if there is none. */
  uint64_t sequence;
} sw_sampler_state;

/** Initializes an `sw_sampler_state` for `sw_sampler_save()` to fill in. */
#define SW_SAMPLER_STATE_INIT \
  { sizeof(sw_sampler_state), 0, 0, 0, 0, 0, 0 }

/**
 * Gives the state from which training can resume after a number of batches.
 *
 * @param sampler The sampler.
 * @param epoch The current epoch or, since a loader may have moved on, the one that was set before
 *     it.
 * @param batches How many batches of `epoch` each rank has consumed. A rank that has fewer counts
 *     as having consumed all of them. Count the batches that were trained on, and not those that a
 *     loader has read ahead.
 * @param[out] state Receives the state.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_save(const sw_sampler* sampler, uint64_t epoch, size_t batches,
                                 sw_sampler_state* state);

/**
 * Goes to a saved place in an epoch, and deals out the rest of that epoch.
 *
 * The number of ranks and the batch size may have changed. The samples, the seed, the shuffle and
 * any wrapped sequence must be what they were.
 *
 * @param sampler The sampler.
 * @param state A state from `sw_sampler_save()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_sampler_resume(sw_sampler* sampler, const sw_sampler_state* state);

/**
 * Gathers the ranks' per-sample results in the order of the data set.
 *
 * If a sample has several results, the lowest rank's first one is taken. This call is collective
 * and blocking. It works on host memory, whatever the communicator's device.
 *
 * @param indices The sample to which each of this rank's results belongs.
 * @param results This rank's results, one after another.
 * @param count The number of this rank's results.
 * @param bytes_each The size of one result.
 * @param[out] ordered Receives the results for the indices below `samples`. A rank that does not
 *     need them passes `NULL`.
 * @param samples The number of results for which `ordered` has room.
 * @param[out] missing Receives the number of samples without a result, whose places in `ordered`
 *     are left as they are. If it is `NULL` on a rank that has `ordered`, such a sample is an error
 *     on all ranks.
 * @param comm The communicator.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_gather_results(const int64_t* indices, const void* results, size_t count,
                                   size_t bytes_each, void* ordered, size_t samples,
                                   size_t* missing, sw_comm* comm);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SAMPLER_H_ */
