/* Checkpoints: a folder with a safetensors file from each rank, and a manifest. Any engine with the
 * same parameter names loads one, whatever its ranks, stage, buckets and device.
 *
 * An error of a collective call here is an error on every rank, unless the call is out of order. */
#ifndef SHARDWISE_CHECKPOINT_H_
#define SHARDWISE_CHECKPOINT_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Bytes of the caller's to keep in a checkpoint, such as the state of a sampler. */
typedef struct sw_blob {
  const char* name;
  /** At most 1 GiB of host memory. */
  const void* data;
  size_t bytes;
  /** If 0, only rank 0's is saved. */
  int32_t per_rank;
  int32_t reserved; /**< 0. */
} sw_blob;

typedef struct sw_save_options {
  size_t struct_size;
  const sw_blob* blobs;
  size_t blob_count;
  size_t blob_stride;
  /** Unless 0, the checkpoint is saved under rotation. Of those in the parent of `path` that were
   *  saved so, by this engine or by the training that it has resumed, only this many stay. */
  size_t keep_last;
  /** If set, the call returns once it has copied all to host memory. See `sw_checkpoint_wait`. */
  int32_t background;
  int32_t reserved; /**< 0. */
  /** Buffers that the engine does not know, such as those whose shape changes. Rank 0's are saved,
   *  from `data` in host memory, under names that no parameter has. */
  const sw_param* buffers;
  size_t buffer_count;
  size_t buffer_stride;
  /** More engines to save in the same checkpoint, such as one for each optimizer of a model. They
   *  have the ranks and the device of the first engine, and no name is in two of them. The first
   *  engine is the one to wait for, and it remembers what `keep_last` may remove. */
  sw_engine* const* other_engines;
  size_t other_engine_count;
  /** If set, frozen parameters are left out, and only their `sw_checkpoint_frozen_checksum` is
   *  saved. An engine that loads the checkpoint must then have the same ones already. */
  int64_t skip_frozen;
} sw_save_options;

#define SW_SAVE_OPTIONS_INIT                                                                     \
  {                                                                                              \
    sizeof(sw_save_options), NULL, 0, sizeof(sw_blob), 0, 0, 0, NULL, 0, sizeof(sw_param), NULL, \
        0, 0                                                                                     \
  }

/** Saves weights, optimizer state, step counts, group settings, the loss scaler, rank 0's buffers
 *  and the blobs to the folder `path`, which all ranks share, and makes it if need be.
 *  Gradients are neither saved nor lost. A URL is refused, as is a path that starts with `~` or
 * `$`.
 *
 *  Whenever a save stops, the folder holds the whole of the checkpoint that was there or of the new
 *  one. `SW_ERROR_FILE` may thus follow a whole save, as when older ones cannot be removed; it is
 *  also the error if a rank's write outlasts the timeout. Collective and blocking, between passes,
 *  after the work now on `stream`. */
SW_API sw_status sw_checkpoint_save(sw_engine* engine, const char* path,
                                    const sw_save_options* options, sw_stream stream);

/** Waits up to `seconds` for the engine's save in the background, and returns its outcome, or
 *  `SW_PENDING`. A load, `sw_engine_destroy` and the end of the process wait too.
 *
 *  A failure is logged at once. If this call does not return it, the next save is made in the
 *  foreground, and if there is none the process ends with status 1 in place of 0. */
SW_API sw_status sw_checkpoint_wait(sw_engine* engine, double seconds);

/** Gives a checksum of the names, shapes and values of the engine's frozen parameters, or 0 if it
 *  has none. It does not depend on the ranks, the stage or the device, and bf16 or fp16 values
 * count as the fp32 values that they equal. Collective and blocking, between passes. */
SW_API sw_status sw_checkpoint_frozen_checksum(sw_engine* engine, uint64_t* checksum,
                                               sw_stream stream);

/** Has a load take the engine's parameter `name` from the tensor `stored_name`. */
typedef struct sw_rename {
  const char* name;
  const char* stored_name;
} sw_rename;

typedef struct sw_load_options {
  size_t struct_size;
  /** If 0, what is missing, extra or of another shape is left out. Parameters that get weights but
   *  no optimizer state start that anew. */
  int32_t strict;
  /** Leaves optimizer state, step counts, group settings and the scaler as they are. */
  int32_t weights_only;
  /** Reads the data twice, so that damage is found before anything changes. */
  int32_t verify_first;
  int32_t reserved; /**< 0. */
  /** Names that are neither loaded nor missed, such as those of `sw_save_options.buffers`. */
  const char* const* skip;
  size_t skip_count;
  /** If set, all is checked and read as for a load, but nothing changes. */
  int64_t dry_run;
  /** More engines to load in the same call. Each takes the parameters that it has, and a name is
   *  extra only if none has it. They need not divide the parameters as the saved engines did. */
  sw_engine* const* other_engines;
  size_t other_engine_count;
  /** For parameters that are stored under other names. Several may take the same tensor. If the
   *  name of such a parameter is in `skip`, that skips only a stored tensor of this name. */
  const sw_rename* renames;
  size_t rename_count;
  size_t rename_stride;
} sw_load_options;

#define SW_LOAD_OPTIONS_INIT \
  { sizeof(sw_load_options), 1, 0, 1, 0, NULL, 0, 0, NULL, 0, NULL, 0, sizeof(sw_rename) }

/** Loads what `sw_checkpoint_open` takes, by name, and forgets any gradients. Floats are cast.
 *  Collective and blocking, with no unit acquired.
 *
 *  What does not fit is listed by name: in the error, or if the load is not strict in `*left_out`,
 *  unless that is `NULL`. It is an error if nothing fits. A load that is refused changes nothing.
 *  If one fails midway, as it can without `verify_first`, the engine does not step or save until
 *  a load has succeeded. */
SW_API sw_status sw_checkpoint_load(sw_engine* engine, const char* path,
                                    const sw_load_options* options, sw_bytes** left_out,
                                    sw_stream stream);

/* The rest needs no ranks and no GPU. */

/** Gives the error that a save would for the spelling of `path`, without touching any file. */
SW_API sw_status sw_checkpoint_check_path(const char* path);

/** The path of the checkpoint that was saved last, among `parent` itself and the folders in it, or
 *  `NULL` if there is none or no such folder. It is an error if that one lacks a shard, or if one
 *  that cannot be read may be later. */
SW_API sw_status sw_checkpoint_latest(const char* parent, sw_bytes** path);

typedef struct sw_checkpoint sw_checkpoint;

/** Opens a checkpoint's folder, or ordinary weights: a safetensors file, Hugging Face's index of
 *  several, or a folder with either under its usual name. */
SW_API sw_status sw_checkpoint_open(const char* path, sw_checkpoint** checkpoint);

/** Closes a checkpoint, and frees all that the calls below have returned. */
SW_API void sw_checkpoint_destroy(sw_checkpoint* checkpoint);

/** How many ranks saved the checkpoint; 0 for ordinary weights and for `NULL`. */
SW_API int sw_checkpoint_ranks(const sw_checkpoint* checkpoint);

/** Gives a checkpoint's parameters, without `data` or `unit`; `stride` is `sizeof(sw_param)` in
 * this library. In ordinary weights, a type that cannot be trained counts as frozen. */
SW_API sw_status sw_checkpoint_params(sw_checkpoint* checkpoint, const sw_param** params,
                                      size_t* count, size_t* stride);

/** Reads the whole weights of one of those parameters, in its `dtype`, into exactly its `bytes` of
 *  host memory. */
SW_API sw_status sw_checkpoint_read(sw_checkpoint* checkpoint, const char* name, void* values,
                                    size_t bytes);

#define SW_SHARED (-1)

/** The blob that `rank` saved, or an `SW_SHARED` one. `*data` is `NULL` if there is none. */
SW_API sw_status sw_checkpoint_blob(sw_checkpoint* checkpoint, const char* name, int rank,
                                    const void** data, size_t* bytes);

/** Lists all that the checkpoint holds, for people or as JSON. */
SW_API sw_status sw_checkpoint_describe(sw_checkpoint* checkpoint, int as_json, const char** text);

/** Is called now and then with the bytes done so far and in all. Any result but 0 stops the work,
 *  with `SW_ERROR_FILE`. */
typedef int (*sw_progress)(void* context, uint64_t done, uint64_t total);

/** Reads everything, and names the file and tensor of the first damage. Ordinary weights have no
 *  checksums, so only their structure is checked. `progress` may be `NULL`. */
SW_API sw_status sw_checkpoint_verify(sw_checkpoint* checkpoint, sw_progress progress,
                                      void* context);

/** Stands for the type in which weights are stored: fp32 for those that a checkpoint has trained.
 */
#define SW_STORED_DTYPE (-2)

typedef struct sw_consolidate_options {
  size_t struct_size;
  /** For weights that are floats: fp32, bf16, fp16, `SW_OWN_DTYPE` or `SW_STORED_DTYPE`. */
  int32_t dtype;
  /** Adds "moment1/NAME", "step/NAME" and so on for each parameter. */
  int32_t with_optimizer;
  /** Unless 0, `out` is a folder, and gets files of about this size at most and their index. */
  uint64_t max_file_bytes;
  sw_progress progress;
  void* progress_context;
} sw_consolidate_options;

#define SW_CONSOLIDATE_OPTIONS_INIT \
  { sizeof(sw_consolidate_options), SW_STORED_DTYPE, 0, 0, NULL, NULL }

/** Streams whole tensors to the ordinary safetensors file `out`, which appears only once it is
 *  complete. A tied weight is written under each of its names. */
SW_API sw_status sw_checkpoint_consolidate(sw_checkpoint* checkpoint, const char* out,
                                           const sw_consolidate_options* options);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_CHECKPOINT_H_ */
