/**
 * @file
 * Saving, loading and reading checkpoints.
 *
 * A checkpoint is a folder with a manifest and a safetensors file from each rank. Any engine with
 * the same parameter names can load it, whatever its ranks, stage, buckets and device.
 *
 * The calls that take an engine are collective, except for `sw_checkpoint_wait()`. An error of a
 * collective call is an error on every rank, unless the call is out of order. The other calls need
 * no ranks and no GPU.
 */
#ifndef SHARDWISE_CHECKPOINT_H_
#define SHARDWISE_CHECKPOINT_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Bytes of the caller's to keep in a checkpoint, such as the state of a sampler. */
typedef struct sw_blob {
  /** The name under which `sw_checkpoint_blob()` finds the blob. */
  const char* name;
  /** The contents, in host memory. */
  const void* data;
  /** The size of `data`, at most 1 GiB. */
  size_t bytes;
  /** If set, every rank's blob is saved. If 0, only rank 0's is saved, as an `SW_SHARED` blob. */
  int32_t per_rank;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_blob;

/** The options of `sw_checkpoint_save()` and `sw_snapshot()`. */
typedef struct sw_save_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The blobs to save with the engine's state. Default: `NULL`. */
  const sw_blob* blobs;
  /** The number of `blobs`. Default: 0. */
  size_t blob_count;
  /** The stride of `blobs`. Default: `sizeof(sw_blob)`. */
  size_t blob_stride;
  /**
   * The number of checkpoints that rotation keeps in the parent folder of `path`. Default: 0, which
   * means no rotation.
   *
   * Rotation counts and removes only checkpoints that were saved with `keep_last`, by this engine
   * or by the training that it has resumed.
   */
  size_t keep_last;
  /**
   * If set, the save returns once it has copied everything to host memory, and writes in the
   * background. See `sw_checkpoint_wait()`. Default: 0.
   */
  int32_t background;
  /** Reserved. It must be 0. */
  int32_t reserved;
  /**
   * Buffers to save that the engine does not know, such as those whose shape changes. Rank 0's are
   * saved, from `data` in host memory. No parameter may have one of their names. Default: `NULL`.
   */
  const sw_param* buffers;
  /** The number of `buffers`. Default: 0. */
  size_t buffer_count;
  /** The stride of `buffers`. Default: `sizeof(sw_param)`. */
  size_t buffer_stride;
  /**
   * More engines to save in the same checkpoint, such as one for each optimizer of a model.
   * Default: `NULL`.
   *
   * They must have the ranks and the device of the first engine, and no name may be in two engines.
   * The first engine is the one to wait for, and it remembers what `keep_last` may remove.
   */
  sw_engine* const* other_engines;
  /** The number of `other_engines`. Default: 0. */
  size_t other_engine_count;
  /**
   * If set, frozen parameters are left out, and only their `sw_checkpoint_frozen_checksum()` is
   * saved. An engine that loads the checkpoint must then have the same frozen parameters already.
   * Default: 0.
   */
  int64_t skip_frozen;
} sw_save_options;

/** Initializes an `sw_save_options` with the defaults. */
#define SW_SAVE_OPTIONS_INIT                                                                     \
  {                                                                                              \
    sizeof(sw_save_options), NULL, 0, sizeof(sw_blob), 0, 0, 0, NULL, 0, sizeof(sw_param), NULL, \
        0, 0                                                                                     \
  }

/**
 * Saves an engine's state as a checkpoint.
 *
 * The checkpoint holds the weights, the optimizer state, the step counts, the group settings, the
 * loss scaler, rank 0's buffers and the blobs. Gradients are not saved, but they stay in the
 * engine. Wherever a save stops, the folder holds either the whole checkpoint that was there or the
 * whole new one.
 *
 * This call is collective and blocking, and comes between passes.
 *
 * @param engine The engine.
 * @param path The checkpoint's folder, which all ranks must share. It is created if need be. A URL
 *     is refused, as is a path that starts with `~` or `$`.
 * @param options The options, or `NULL` for the defaults.
 * @param stream The state is read after the work that is now on this stream.
 * @return `SW_OK` or an error. `SW_ERROR_FILE` may follow a complete save, as when older
 *     checkpoints cannot be removed. It is also the error if a rank's write outlasts the timeout.
 */
SW_API sw_status sw_checkpoint_save(sw_engine* engine, const char* path,
                                    const sw_save_options* options, sw_stream stream);

/**
 * Waits for an engine's background save.
 *
 * A load, `sw_engine_destroy()` and the end of the process wait for that save too. This call is not
 * collective.
 *
 * A failed background save is logged at once. If this call does not return the failure, the next
 * save is made in the foreground. If there is no next save, the process ends with status 1 in place
 * of 0.
 *
 * @param engine The engine.
 * @param seconds The longest time to wait. 0 polls, and `INFINITY` sets no limit.
 * @return The outcome of the save, or `SW_PENDING` if it is not done.
 */
SW_API sw_status sw_checkpoint_wait(sw_engine* engine, double seconds);

/**
 * Computes a checksum of the names, shapes and values of an engine's frozen parameters.
 *
 * The checksum does not depend on the ranks, the stage or the device. Values in bf16 or fp16 count
 * as the fp32 values that they equal. This call is collective and blocking, and comes between
 * passes.
 *
 * @param engine The engine.
 * @param[out] checksum Receives the checksum, or 0 if the engine has no frozen parameters.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_frozen_checksum(sw_engine* engine, uint64_t* checksum,
                                               sw_stream stream);

/** Makes a load take a parameter from a tensor that is stored under another name. */
typedef struct sw_rename {
  /** The parameter's name in the engine. */
  const char* name;
  /** The tensor's name in the checkpoint. */
  const char* stored_name;
} sw_rename;

/** The options of `sw_checkpoint_load()` and `sw_resume()`. */
typedef struct sw_load_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /**
   * If set, a tensor that is missing, extra or of another shape is an error. If 0, it is left out,
   * and parameters that get weights but no optimizer state start that state anew. Default: 1.
   */
  int32_t strict;
  /**
   * If set, the optimizer state, the step counts, the group settings and the loss scaler stay as
   * they are. Default: 0.
   */
  int32_t weights_only;
  /**
   * If set, the data is read twice, so that damage is found before anything changes. Default: 1.
   */
  int32_t verify_first;
  /** Reserved. It must be 0. */
  int32_t reserved;
  /**
   * Names that are neither loaded nor reported as missing or extra, such as those of
   * `sw_save_options::buffers`. Default: `NULL`.
   */
  const char* const* skip;
  /** The number of names in `skip`. Default: 0. */
  size_t skip_count;
  /** If set, everything is checked and read as for a load, but nothing changes. Default: 0. */
  int64_t dry_run;
  /**
   * More engines to load in the same call. Default: `NULL`.
   *
   * Each engine takes the parameters that it has, and a name is extra only if no engine has it. The
   * engines need not divide the parameters as the saved engines did.
   */
  sw_engine* const* other_engines;
  /** The number of `other_engines`. Default: 0. */
  size_t other_engine_count;
  /**
   * The parameters that are stored under other names. Default: `NULL`.
   *
   * Several parameters may take the same tensor. If a renamed parameter's own name is in `skip`,
   * only a stored tensor of that name is skipped.
   */
  const sw_rename* renames;
  /** The number of `renames`. Default: 0. */
  size_t rename_count;
  /** The stride of `renames`. Default: `sizeof(sw_rename)`. */
  size_t rename_stride;
} sw_load_options;

/** Initializes an `sw_load_options` with the defaults. */
#define SW_LOAD_OPTIONS_INIT \
  { sizeof(sw_load_options), 1, 0, 1, 0, NULL, 0, 0, NULL, 0, NULL, 0, sizeof(sw_rename) }

/**
 * Loads a checkpoint or ordinary weights into an engine, matching parameters by name.
 *
 * Floats are cast to the parameters' types, and any gradients are discarded. This call is
 * collective and blocking. No unit may be acquired.
 *
 * A strict load fails if anything does not fit, and its error lists the names. Any load fails if
 * nothing fits. A load that is refused changes nothing. If a load fails midway, as it can without
 * `verify_first`, the engine does not step or save until a load has succeeded.
 *
 * @param engine The engine.
 * @param path Anything that `sw_checkpoint_open()` takes.
 * @param options The options, or `NULL` for the defaults.
 * @param[out] left_out Receives a text that names what a load that is not strict has left out. The
 *     caller destroys it. This argument may be `NULL`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_load(sw_engine* engine, const char* path,
                                    const sw_load_options* options, sw_bytes** left_out,
                                    sw_stream stream);

/**
 * Checks the spelling of a path as a save would, without touching any file.
 *
 * @param path The path of a checkpoint's folder.
 * @return `SW_OK`, or the error that `sw_checkpoint_save()` would give for this spelling.
 */
SW_API sw_status sw_checkpoint_check_path(const char* path);

/**
 * Finds the checkpoint that was saved last, among a folder itself and the folders in it.
 *
 * It is an error if that checkpoint lacks a shard, or if one that cannot be read may be later.
 *
 * @param parent The folder to search.
 * @param[out] path Receives the checkpoint's path, which the caller destroys. It receives `NULL` if
 *     there is no checkpoint or no such folder.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_latest(const char* parent, sw_bytes** path);

/** A checkpoint or a set of ordinary weights that is open for reading. */
typedef struct sw_checkpoint sw_checkpoint;

/**
 * Opens a checkpoint or ordinary weights for reading.
 *
 * @param path A checkpoint's folder, or ordinary weights. Ordinary weights are a safetensors file,
 *     Hugging Face's index of several such files, or a folder that has either under its usual name.
 * @param[out] checkpoint Receives the handle, which the caller frees with
 *     `sw_checkpoint_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_open(const char* path, sw_checkpoint** checkpoint);

/**
 * Closes a checkpoint, and frees the parameters, blobs and texts that it has given out.
 *
 * @param checkpoint The open checkpoint, or `NULL`.
 */
SW_API void sw_checkpoint_destroy(sw_checkpoint* checkpoint);

/**
 * Returns how many ranks saved a checkpoint.
 *
 * @param checkpoint The open checkpoint.
 * @return The number of ranks, or 0 for ordinary weights and for `NULL`.
 */
SW_API int sw_checkpoint_ranks(const sw_checkpoint* checkpoint);

/**
 * Lists the parameters of a checkpoint.
 *
 * Their `data` and `unit` are not set. In ordinary weights, a tensor whose type cannot be trained
 * counts as frozen.
 *
 * @param checkpoint The open checkpoint.
 * @param[out] params Receives the array, which belongs to `checkpoint`.
 * @param[out] count Receives the number of parameters.
 * @param[out] stride Receives the array's stride, which is `sizeof(sw_param)` in the library.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_params(sw_checkpoint* checkpoint, const sw_param** params,
                                      size_t* count, size_t* stride);

/**
 * Reads the whole weights of one parameter from a checkpoint.
 *
 * @param checkpoint The open checkpoint.
 * @param name A name that `sw_checkpoint_params()` lists.
 * @param[out] values Host memory that receives the weights, in the listed `dtype`.
 * @param bytes The size of `values`, which must be exactly that of the weights.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_read(sw_checkpoint* checkpoint, const char* name, void* values,
                                    size_t bytes);

/** In place of a rank, selects a blob that was saved without `per_rank`. */
#define SW_SHARED (-1)

/**
 * Reads a blob from a checkpoint.
 *
 * @param checkpoint The open checkpoint.
 * @param name The blob's name.
 * @param rank The rank that saved the blob, or `SW_SHARED`.
 * @param[out] data Receives the contents, which belong to `checkpoint`, or `NULL` if there is no
 *     such blob.
 * @param[out] bytes Receives the blob's size.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_blob(sw_checkpoint* checkpoint, const char* name, int rank,
                                    const void** data, size_t* bytes);

/**
 * Describes everything that a checkpoint holds.
 *
 * @param checkpoint The open checkpoint.
 * @param as_json If set, the text is JSON. Otherwise it is for people to read.
 * @param[out] text Receives the text, which belongs to `checkpoint`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_describe(sw_checkpoint* checkpoint, int as_json, const char** text);

/**
 * A callback that is told now and then how far a long call has come.
 *
 * @param context The context that was given with the callback.
 * @param done The bytes done so far.
 * @param total The bytes to do in all.
 * @return 0 to go on. Anything else stops the work with `SW_ERROR_FILE`.
 */
typedef int (*sw_progress)(void* context, uint64_t done, uint64_t total);

/**
 * Reads a whole checkpoint to check it for damage.
 *
 * Ordinary weights have no checksums, so only their structure is checked.
 *
 * @param checkpoint The open checkpoint.
 * @param progress A callback for progress, or `NULL`.
 * @param context The first argument of `progress`.
 * @return `SW_OK`, or an error that names the file and the tensor of the first damage.
 */
SW_API sw_status sw_checkpoint_verify(sw_checkpoint* checkpoint, sw_progress progress,
                                      void* context);

/**
 * In place of an `sw_dtype`, selects the type in which weights are stored. That is fp32 for a
 * checkpoint's trained weights.
 */
#define SW_STORED_DTYPE (-2)

/** The options of `sw_checkpoint_consolidate()`. */
typedef struct sw_consolidate_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /**
   * The type to write for weights that are floats: `SW_F32`, `SW_BF16`, `SW_F16`, `SW_OWN_DTYPE` or
   * `SW_STORED_DTYPE`. Default: `SW_STORED_DTYPE`.
   */
  int32_t dtype;
  /**
   * If set, the output also has `"moment1/NAME"`, `"step/NAME"` and so on for each parameter.
   * Default: 0.
   */
  int32_t with_optimizer;
  /**
   * If not 0, `out` is a folder, which gets files of at most about this size and an index of them.
   * Default: 0, which writes one file.
   */
  uint64_t max_file_bytes;
  /** A callback for progress. Default: `NULL`. */
  sw_progress progress;
  /** The first argument of `progress`. Default: `NULL`. */
  void* progress_context;
} sw_consolidate_options;

/** Initializes an `sw_consolidate_options` with the defaults. */
#define SW_CONSOLIDATE_OPTIONS_INIT \
  { sizeof(sw_consolidate_options), SW_STORED_DTYPE, 0, 0, NULL, NULL }

/**
 * Streams a checkpoint's tensors, whole, into an ordinary safetensors file.
 *
 * The file appears only once it is complete. A tied weight is written under each of its names.
 *
 * @param checkpoint The open checkpoint.
 * @param out The file to write, or a folder if `max_file_bytes` is set.
 * @param options The options, or `NULL` for the defaults.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_checkpoint_consolidate(sw_checkpoint* checkpoint, const char* out,
                                           const sw_consolidate_options* options);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_CHECKPOINT_H_ */
