/**
 * @file
 * The engine: data-parallel training with sharded optimizer state, gradients and weights.
 *
 * A step consists of one or more passes, followed by an update:
 *
 * @code{.txt}
 * for each unit:            acquire; forward; release
 * for each unit, reversed:  acquire; backward; release
 *     for each gradient:        grad_buffer or add_grad, any number of times; grad_ready
 * backward_end
 * step                      or: norm, then update or skip
 * @endcode
 *
 * Only stage 3 needs acquire and release, but the same loop runs at every stage. Gradients are
 * averaged over the ranks and summed over the passes. The ranks may use different units in a pass.
 *
 * Calls identify a parameter by its index in the array that was given to `sw_engine_create()`. A
 * call that is out of order returns `SW_ERROR_ORDER` and changes nothing. Tensor names such as
 * `"grad/sum"` are defined in state.h.
 */
#ifndef SHARDWISE_ENGINE_H_
#define SHARDWISE_ENGINE_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"
#include "shardwise/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/** An engine, which holds a model's weights, gradients and optimizer state across the ranks. */
typedef struct sw_engine sw_engine;

/** What the engine does with a parameter. */
typedef enum sw_role {
  /**
   * Weights that are trained. They are fp32, or bf16 or fp16 with an fp32 master copy. Their
   * gradients have the same type as the weights.
   */
  SW_TRAINED = 0,
  /** Weights of any type that have no gradient and no optimizer state. */
  SW_FROZEN = 1,
  /**
   * A tensor of any type that the model itself changes, such as a running mean. It is not sharded.
   * It stays in the parameter's `data`, which must be device memory that lives as long as the
   * engine.
   */
  SW_BUFFER = 2,
  /**
   * Frozen bf16 or fp16 weights that were rounded from fp32. The engine keeps the fp32 values as a
   * sharded `"master"` tensor, which is what checkpoints hold.
   */
  SW_FROZEN_WITH_MASTER = 3,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_ROLE_32_BITS = 0x7FFFFFFF
} sw_role;

/** The description of one parameter. Zero the fields that you do not set. */
typedef struct sw_param {
  /** The name in UTF-8. It must be unique and not empty. */
  const char* name;
  /** The type of the weights. */
  sw_dtype dtype;
  /** The number of dimensions. 0 makes a scalar. */
  int32_t ndim;
  /** The `ndim` extents. */
  const int64_t* shape;
  /** The initial values, in host or device memory. Only rank 0's are read. `NULL` means zeros. */
  void* data;
  /** The index of the parameter's group in `sw_engine_options::groups`. */
  size_t group;
  /**
   * The parameter's unit. The parameters that one piece of the model uses share a unit, whatever
   * their types and roles. Number the units from 0 in the order of the forward pass.
   */
  size_t unit;
  /**
   * The name of an earlier parameter that is the same tensor, in any unit, or `NULL` if there is
   * none. The two must agree in type, shape, role and group, and the gradients given for them add
   * up. This parameter's `data` must be `NULL` or equal to the other's.
   */
  const char* tied_to;
  /** What the engine does with the parameter. 0 is `SW_TRAINED`. */
  sw_role role;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_param;

/** The settings of a dynamic loss scale. */
typedef struct sw_scaler {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The scale of the first step. Default: 65536. */
  double initial;
  /** The factor applied after `interval` steps in a row without inf or NaN. Default: 2. */
  double growth;
  /** The factor applied after a step with inf or NaN. Default: 0.5. */
  double backoff;
  /** The number of steps in a row without inf or NaN after which the scale grows. Default: 2000. */
  int64_t interval;
} sw_scaler;

/** Initializes an `sw_scaler` with the defaults. */
#define SW_SCALER_INIT \
  { sizeof(sw_scaler), 65536.0, 2.0, 0.5, 2000 }

/** The `unit` that an `sw_allocator` is given for memory that does not hold a unit's weights. */
#define SW_NO_UNIT SIZE_MAX

/**
 * A framework's allocator of device memory, from which the engine takes its temporary buffers.
 *
 * Those buffers hold gathered weights, whole gradients and the weights of
 * `sw_engine_gather_begin()`. With a shared allocator, neither the framework nor the engine holds
 * free memory that the other lacks.
 *
 * The callbacks run on the thread and with the stream of the engine call that needs them, until
 * `sw_engine_destroy()` returns. They must not call the engine.
 */
typedef struct sw_allocator {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The first argument of each callback. Default: `NULL`. */
  void* context;
  /**
   * Stores in `*data` the address of `bytes` bytes, aligned to 16, that work on `stream` may use
   * from now on. Required.
   *
   * At stage 3 `unit` is the unit whose weights will be gathered there, ahead of its acquire or
   * during it. For other memory it is `SW_NO_UNIT`. If the callback fails in the middle of a pass,
   * the engine fails.
   */
  sw_status (*allocate)(void* context, size_t bytes, size_t unit, sw_stream stream, void** data);
  /**
   * Takes back the memory at `data` that was allocated for `unit`. Work that is queued on `stream`
   * from now on may reuse it. Required.
   */
  void (*release)(void* context, void* data, size_t unit, sw_stream stream);
  /**
   * Returns cached memory to the device. The engine calls it before it allocates memory that other
   * ranks address, which it cannot take from this allocator. Optional. Default: `NULL`.
   */
  void (*trim)(void* context);
} sw_allocator;

/** Initializes an `sw_allocator` that has no callbacks yet. */
#define SW_ALLOCATOR_INIT \
  { sizeof(sw_allocator), NULL, NULL, NULL, NULL }

/** In place of an `sw_dtype`, selects each parameter's own type, which its gradient has too. */
#define SW_OWN_DTYPE (-1)

/** The options of `sw_engine_create()`. */
typedef struct sw_engine_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /**
   * What is sharded. Stage 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the
   * weights too. Default: 2.
   */
  int32_t stage;
  /**
   * The size of a shard group, for hybrid sharding. Each run of this many consecutive ranks shares
   * the shards and holds one replica. Default: 0, which means all ranks.
   */
  int32_t shard_ranks;

  /**
   * The optimizer settings of each parameter group. Their `struct_size` serves as the array's
   * stride. Default: `NULL`, which makes one group with the defaults of AdamW.
   */
  const sw_optimizer* groups;
  /** The number of `groups`. Default: 0. */
  size_t group_count;
  /** The `p` of the gradient's norm, which is above 0 or `INFINITY`. Default: 2. */
  double norm_type;
  /** The settings of a dynamic loss scale. Default: `NULL`, which means no loss scale. */
  const sw_scaler* scaler;
  /**
   * The `sw_dtype` in which gradients travel: fp32, bf16 or fp16. They are always summed in fp32,
   * so NCCL carries them as fp32 once they are rounded to this type. Default: `SW_OWN_DTYPE`.
   */
  int32_t wire_dtype;
  /**
   * If set, the summed gradient is divided by the total from `sw_engine_add_weight()` instead of by
   * the number of ranks. Default: 0.
   */
  int32_t weighted;
  /**
   * If set, `sw_engine_backward_end()` refuses once to end a pass that lacks a gradient, and names
   * the parameter. Default: 0.
   */
  int32_t strict;
  /**
   * If set, every trained parameter is frozen, and there is no backward pass. It needs stage 0
   * or 3. Default: 0.
   */
  int32_t inference;

  /**
   * If set, master weights and optimizer state stay in pinned host memory, where the host's kernels
   * update them while the calling thread waits. It has no effect on an engine on the host.
   * Default: 0.
   */
  int32_t move_params_to_cpu;
  /**
   * If set, the reduced gradients stay in pinned host memory too. It needs `move_params_to_cpu`.
   * Default: 0.
   */
  int32_t move_grads_to_cpu;

  /**
   * At stages 0 to 2, the largest size of a bucket in which gradients are reduced. Default: 25 MiB.
   */
  size_t bucket_bytes;
  /**
   * At stages 0 to 2, every parameter's index in the order in which gradients are expected, such as
   * `sw_engine_grad_order()` gives. Buckets are formed in this order. Default: `NULL`, which means
   * from the last parameter to the first.
   */
  const size_t* grad_order;
  /**
   * At stages 0 to 2, if set, each parameter's `data` receives the weights at creation and whenever
   * they change. It must then be device memory that lives as long as the engine. What you write to
   * it between updates counts, in place of writes to the engine's own memory. Default: 0.
   */
  int32_t write_back;

  /**
   * At stage 3, if set, a unit's weights are freed after the forward pass and gathered again for
   * the backward pass. If 0, a unit stays whole, and is gathered only once in each step.
   * Default: 1.
   */
  int32_t reshard_after_forward;
  /**
   * At stage 3, a value of `reshard_after_forward` for each unit from 0 to the highest. Default:
   * `NULL`, which applies that field to all units.
   */
  const int32_t* reshard_units;
  /** At stage 3, if set, the next unit is gathered while the current one is in use. Default: 1. */
  int32_t prefetch;

  /**
   * If set, released weights and reduced gradient buffers are filled with NaN, for debugging.
   * Default: 0.
   */
  int32_t poison;
  /** The initial values are read after the work that is now on this stream. Default: `NULL`. */
  sw_stream stream;
  /**
   * The allocator for temporary buffers. The engine copies the struct. Default: `NULL`, with which
   * the engine keeps pools of its own.
   */
  const sw_allocator* allocator;

  /**
   * The number of skipped steps in a row that causes `SW_ERROR_DIVERGED`. Steps after which the
   * loss scale falls do not count. Default: 0, which means 20.
   */
  int64_t max_skips;
  /**
   * An overflow causes `SW_ERROR_DIVERGED` once the loss scale has fallen to this value. A
   * `weighted` engine compares the scale times a rank's mean weight. Default: 0, which means 1, or
   * 1/256 of the first scale if that is less.
   */
  double min_loss_scale;

  /**
   * If set, the engine does not look for writes to shards, or to the memory that is passed to
   * `sw_engine_acquire()`. It is for a framework that takes care of those writes itself, which it
   * must do on all ranks or on none. Default: 0.
   */
  int32_t trusts_writes;
  /** Reserved. It must be 0. */
  int32_t reserved;

  /**
   * The bits in which the optimizer's moments are kept: 8 or 32. Default: 0, which means 32.
   *
   * With 8, a 16-bit weight has an 8-bit correction in place of its fp32 master, and its summed
   * gradient is kept in bf16. No group may then be `SW_EXTERNAL`.
   */
  int32_t state_bits;
  /**
   * `SW_CODEC_INT8` or `SW_CODEC_INT4` encodes the gradients and weights that cross between
   * machines. It has no effect on one machine. Default: `SW_CODEC_NONE`.
   *
   * The weights of a pass then only approximate the masters. Up to stage 2 they follow the masters
   * by encoded differences. Stage 3 gathers them in 8 bits, except for vectors of up to 65,536
   * elements.
   */
  sw_codec compress;
} sw_engine_options;

/** Initializes an `sw_engine_options` with the defaults. */
#define SW_ENGINE_OPTIONS_INIT                                                                  \
  {                                                                                             \
    sizeof(sw_engine_options), 2, 0, NULL, 0, 2.0, NULL, SW_OWN_DTYPE, 0, 0, 0, 0, 0, 25 << 20, \
        NULL, 0, 1, NULL, 1, 0, NULL, NULL, 0, 0.0, 0, 0, 0, SW_CODEC_NONE                      \
  }

/**
 * Returns the name of a preset, which is a stage together with its settings.
 *
 * This call is not collective.
 *
 * @param index The number of the preset, counted from 0.
 * @return A static string, or `NULL` if `index` is past the last preset.
 */
SW_API const char* sw_preset_name(size_t index);

/**
 * Returns a sentence that describes a preset.
 *
 * This call is not collective.
 *
 * @param index The number of the preset, counted from 0.
 * @return A static string, or `NULL` if `index` is past the last preset.
 */
SW_API const char* sw_preset_description(size_t index);

/**
 * Applies a preset to an engine's options.
 *
 * It sets `stage`, `reshard_after_forward`, `prefetch`, `move_params_to_cpu` and
 * `move_grads_to_cpu`. This call is not collective.
 *
 * @param name A name from `sw_preset_name()`, such as `"zero3"`.
 * @param[in,out] options The options to change, which must have been initialized.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_preset_apply(const char* name, sw_engine_options* options);

/**
 * Creates an engine on a communicator's device, with rank 0's initial values on every rank.
 *
 * This call is collective and blocking. If the ranks' parameters or options differ, all ranks get
 * an error that names the first difference. Only `strict`, `poison`, `write_back` and `allocator`
 * may differ among them.
 *
 * @param comm The ranks that train together. The engine communicates apart from `comm`, which stays
 *     free for the caller's collectives and for other engines, and may be destroyed first.
 * @param params The model's parameters.
 * @param count The number of parameters, which is at least 1.
 * @param stride `sizeof(sw_param)`.
 * @param options The options, or `NULL` for the defaults.
 * @param[out] engine Receives the engine, which the caller frees with `sw_engine_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_create(sw_comm* comm, const sw_param* params, size_t count,
                                  size_t stride, const sw_engine_options* options,
                                  sw_engine** engine);

/**
 * Frees an engine, after waiting for its queued work unless it has failed.
 *
 * This call is not collective, so other ranks may still read this rank's shards. On GPUs and
 * between machines, the shards therefore stay until all ranks have destroyed the engine. A process
 * that exits with status 0 waits for that, or until nobody has read them for the length of the
 * timeout.
 *
 * @param engine The engine, or `NULL`.
 */
SW_API void sw_engine_destroy(sw_engine* engine);

/* Weights */

/** The pass for which a unit is acquired. */
typedef enum sw_pass {
  SW_FORWARD = 0,              /**< The forward pass. */
  SW_BACKWARD = 1,             /**< The backward pass. */
  SW_PASS_32_BITS = 0x7FFFFFFF /**< Not a value. It keeps the enum 32 bits wide. */
} sw_pass;

/**
 * Makes a unit's weights whole for work on a stream, until the matching `sw_engine_release()`.
 *
 * Acquires may nest and repeat, for one unit or for several.
 *
 * This call normally needs no other rank. The exception is stage 3 when the shard group's GPUs are
 * on several machines or cannot map each other's memory. All ranks of the group must then make the
 * same acquires and releases.
 *
 * @param engine The engine.
 * @param unit The unit's number.
 * @param pass The pass that uses the weights.
 * @param into At stage 3, the caller's device memory for the weights, or `NULL`. It has the
 *     `unit_bytes` that `sw_engine_locate()` gives, is aligned to 8 bytes, and is needed until the
 *     release. With `NULL` the weights go to the engine's pool, or on one host are read where their
 *     owners keep them. At the other stages it must be `NULL`.
 * @param[out] address Receives the address of the unit's weights at stage 3, and `NULL` at the
 *     other stages. This argument may be `NULL`.
 * @param stream The stream whose later work uses the weights.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_acquire(sw_engine* engine, size_t unit, sw_pass pass, void* into,
                                   void** address, sw_stream stream);

/**
 * Gives an acquired unit back, once the work that is now on a stream is done.
 *
 * At stage 3 the unit's last release frees its weights, and its last release for `SW_BACKWARD` lets
 * its gradients be reduced. The call needs other ranks only where `sw_engine_acquire()` does.
 *
 * @param engine The engine.
 * @param unit The unit's number.
 * @param pass The pass for which the unit was acquired.
 * @param stream The stream whose work has used the weights.
 * @return `SW_OK` or an error. An `inference` engine has no update that could report a write to the
 *     weights, so this call reports it as `SW_ERROR_ORDER`, after it has released the unit. On a
 *     GPU or a host stream that report comes up to eight passes late.
 */
SW_API sw_status sw_engine_release(sw_engine* engine, size_t unit, sw_pass pass, sw_stream stream);

/**
 * Gives the address of a parameter's whole weights.
 *
 * Up to stage 2 the address never changes. A read outside an acquire must be ordered with the
 * stream of an update, either before it or after it. What every rank writes to the weights between
 * updates counts, for the master weights too.
 *
 * At stage 3 the parameter's unit must be acquired or in a scope of `sw_engine_gather_begin()`, and
 * the address holds for that time.
 *
 * At stage 3 or with `write_back`, write to the weights only in a writable scope.
 * `sw_engine_update()` reports other writes, and writes that differ among the ranks. This call is
 * not collective.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param[out] weights Receives the address, which is at a multiple of 64 elements in the engine's
 *     memory.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_weights(sw_engine* engine, size_t param, void** weights);

/**
 * Tells where a parameter lies in its gathered unit at stage 3.
 *
 * This call is not collective.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param[out] offset_bytes Receives the parameter's offset from the start of the unit.
 * @param[out] unit_bytes Receives the size of the whole unit.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_locate(const sw_engine* engine, size_t param, size_t* offset_bytes,
                                  size_t* unit_bytes);

/**
 * Copies rank 0's values of every `SW_BUFFER` parameter to all ranks.
 *
 * This call is collective.
 *
 * @param engine The engine.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_sync_buffers(sw_engine* engine, sw_stream stream);

/* Gradients */

/**
 * Lends the caller the engine's buffer for a parameter's gradient.
 *
 * The loan lasts until `sw_engine_grad_ready()` for this parameter, or the end of the pass. At
 * stage 3 the parameter's unit must be acquired for `SW_BACKWARD`, and the loan also ends with that
 * acquire. This call is not collective.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param[out] grad Receives the address of the buffer, which has the parameter's type.
 * @param[out] add Receives 1 if the caller must add to the buffer, or 0 if it must overwrite every
 *     element, like the beta of a matrix product. Nothing is zeroed. If `add` is `NULL`, the caller
 *     always adds, and the engine zeroes a buffer that has no gradient yet.
 * @param stream The stream whose later work writes the gradient.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_grad_buffer(sw_engine* engine, size_t param, void** grad, int* add,
                                       sw_stream stream);

/**
 * Adds a tensor of the caller's to a parameter's gradient.
 *
 * This call is not collective.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param grad The tensor, in device memory, with as many elements as the parameter.
 * @param dtype The tensor's type: fp32, bf16 or fp16.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_add_grad(sw_engine* engine, size_t param, const void* grad,
                                    sw_dtype dtype, sw_stream stream);

/**
 * Declares that a parameter's gradient is complete for this pass.
 *
 * A tied parameter needs this call under each of its names. At stages 0 to 2, full buckets are
 * reduced in the background while the backward pass goes on. This call is not collective, and the
 * ranks may report their parameters in different orders.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param stream The gradient is complete once the work that is now on this stream is done.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_grad_ready(sw_engine* engine, size_t param, sw_stream stream);

/** One gradient for `sw_engine_add_grads()`. */
typedef struct sw_gradient {
  /** The parameter's index. */
  size_t param;
  /**
   * The tensor to add, in device memory. `NULL` adds nothing, which suits the further names of a
   * tied parameter.
   */
  const void* data;
  /** The tensor's type: fp32, bf16 or fp16. */
  sw_dtype dtype;
  /** If set, the parameter's gradient is then declared ready. */
  int32_t is_ready;
} sw_gradient;

/**
 * Adds several tensors to their parameters' gradients, and optionally declares them ready.
 *
 * The result is that of `sw_engine_add_grad()` and `sw_engine_grad_ready()` for each item in turn,
 * but there is one launch for each bucket instead of one for each tensor. This call is not
 * collective.
 *
 * @param engine The engine.
 * @param grads The gradients.
 * @param count The number of gradients.
 * @param stride `sizeof(sw_gradient)`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_add_grads(sw_engine* engine, const sw_gradient* grads, size_t count,
                                     size_t stride, sw_stream stream);

/**
 * Tells in which bucket a parameter's gradient is reduced.
 *
 * The gradients of one bucket are reduced together, so they are best passed to
 * `sw_engine_add_grads()` together. This call is not collective.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param[out] bucket Receives the bucket's number. At stage 3 it is the parameter's unit.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_grad_bucket(const sw_engine* engine, size_t param, size_t* bucket);

/**
 * Ends a backward pass, and declares every gradient ready.
 *
 * A gradient that was not given counts as zero. A parameter for which no rank gives any gradient is
 * left out of the step.
 *
 * This call is collective. At stages 0 to 2 it blocks in the first pass that reduces, while the
 * ranks agree to reduce in the order that this pass had. At stage 3 it waits in each pass that
 * reduces until the other ranks have called it, but it does not wait for a GPU.
 *
 * @param engine The engine.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_backward_end(sw_engine* engine, sw_stream stream);

/**
 * Gives the order of gradients on which the ranks agreed in the first pass that reduced.
 *
 * The order suits `sw_engine_options::grad_order`. It exists only at stages 0 to 2. This call is
 * not collective, but all ranks get the same order.
 *
 * @param engine The engine.
 * @param[out] order Receives every parameter's index. It has room for one entry for each parameter.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_grad_order(const sw_engine* engine, size_t* order);

/**
 * Tells which parameters have had a gradient on any rank in this step.
 *
 * This call is collective, and comes between passes. It blocks only if this rank has had no
 * gradient for one of the parameters that it asks about.
 *
 * @param engine The engine.
 * @param[in,out] used A byte for each parameter. Set the bytes of those that you ask about. The
 *     call clears the bytes of those that have had no gradient.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_find_used(sw_engine* engine, uint8_t* used, sw_stream stream);

/**
 * Gives the norm of each parameter's summed gradient, which is the tensor `"grad/sum"`.
 *
 * The norms use the engine's `norm_type`. They date from the last pass that reduced, or from the
 * last `sw_engine_norm()`. This call is not collective, and does not read the gradients again.
 *
 * @param engine The engine.
 * @param[out] norms Device memory that receives one norm for each parameter.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_grad_norms(sw_engine* engine, double* norms, sw_stream stream);

/**
 * Allows writes to the shards of `"grad/sum"`, until the next pass or norm.
 *
 * Every replica must write the same values. No rank may read that tensor until all have written,
 * which a norm, a pass that reduces, or a barrier on the stream ensures. If `sw_engine_norm()` has
 * already been called in this step, it must be called again. In a step that has reduced nothing
 * yet, the last step's sums become this step's.
 *
 * This call is collective, and comes between passes.
 *
 * @param engine The engine.
 * @param used A byte for each parameter, which from now on says whether this rank has had a
 *     gradient for it. `NULL` leaves that record as it is.
 * @param stream The stream whose later work writes to the shards.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_edit_grads(sw_engine* engine, const uint8_t* used, sw_stream stream);

/**
 * Discards the gradient that this rank has accumulated for a parameter without reducing it.
 *
 * That is what it has given in passes with `sync` 0: see `sw_engine_set_sync()`. This call is not
 * collective, and comes between passes.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_drop_grad(sw_engine* engine, size_t param, sw_stream stream);

/**
 * Announces a backward pass, so that a rank that has missed it can find out.
 *
 * This is for programs in which one rank's forward pass may fail while the others go on to the
 * backward pass. Every rank calls it before each pass that reduces, but it waits for no other rank.
 * See `sw_engine_has_missed_pass()`.
 *
 * @param engine The engine.
 * @param position How far the program has come, counted alike on all ranks. A count of the
 *     program's own collectives will do.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_announce_pass(sw_engine* engine, uint64_t position);

/**
 * Tells whether another rank has announced a backward pass that this rank has not.
 *
 * If so, this rank must announce and end a pass too, which may be empty. This call is not
 * collective, but it may block for a second to ask the other machines.
 *
 * @param engine The engine.
 * @param position This rank's position, as for `sw_engine_announce_pass()`. Only passes that were
 *     announced before this position count.
 * @param[out] missed Receives 1 if this rank has missed a pass, and otherwise 0.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_has_missed_pass(sw_engine* engine, uint64_t position, int* missed);

/**
 * Chooses whether the following backward passes reduce their gradients.
 *
 * Every rank calls it, between passes. A step needs a pass that reduces after those that do not,
 * and that pass may be empty.
 *
 * @param engine The engine.
 * @param sync 1 reduces in each pass, as a new engine does. With 0, passes add to whole fp32
 *     gradients on this rank and reduce nothing.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_set_sync(sw_engine* engine, int sync);

/**
 * Adds to the count of samples or tokens by which a `weighted` engine divides this step's gradient.
 *
 * Call it for each pass, or once for all of them. A step whose total over passes and ranks is zero
 * is skipped. This call is not collective.
 *
 * @param engine The engine.
 * @param weight The number of samples or tokens over which this rank's loss was summed.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_add_weight(sw_engine* engine, double weight);

/**
 * Tells whether any rank has another batch, for ranks with different numbers of batches.
 *
 * Every rank calls it before each batch. This call is collective and blocking.
 *
 * Until its next such call, a rank with no batch makes the same collective calls as the others, and
 * the engine discards the gradients and the `sw_engine_add_weight()` counts that it gives.
 * `sw_engine_backward_end()` and the step are enough, except where acquires need all ranks. There
 * the rank runs the model on any input.
 *
 * @param engine The engine.
 * @param has_batch Whether this rank has a batch.
 * @param[out] any Receives 1 if any rank has a batch, and 0 if none has.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_next_batch(sw_engine* engine, int has_batch, int* any);

/**
 * Stops discarding the gradients of a rank that has told `sw_engine_next_batch()` it has no batch.
 *
 * Call it if you leave the loop while some rank still has batches. This call is not collective.
 *
 * @param engine The engine.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_end_batches(sw_engine* engine);

/**
 * Gives the address of the loss scale, by which the caller multiplies its loss.
 *
 * A step changes the value in the order of its stream. Without a scaler the value is 1. This call
 * is not collective.
 *
 * @param engine The engine.
 * @param[out] scale Receives the address, which is in the engine's device memory and never changes.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_loss_scale(const sw_engine* engine, const float** scale);

/**
 * Divides this step's gradients by a loss scale that the caller manages.
 *
 * This is for an engine without a scaler, and comes before the norm. This call is not collective.
 *
 * @param engine The engine.
 * @param scale The loss scale, in device memory. It must have the same value on every rank.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_unscale(sw_engine* engine, const float* scale, sw_stream stream);

/* Steps */

/**
 * Gives a parameter group's optimizer settings, which the next update will use.
 *
 * They are those from creation, from `sw_engine_set_optimizer()` or from a load, whichever came
 * last. `beta1`, `beta2` and `eps` are 0 for SGD, and every setting is 0 for `SW_EXTERNAL`. This
 * call is not collective, and does not wait.
 *
 * To change one setting and keep the rest:
 *
 * @code{.c}
 * sw_optimizer settings = SW_ADAMW_INIT;
 * sw_engine_get_optimizer(engine, 0, &settings);
 * settings.lr *= 0.5;
 * sw_engine_set_optimizer(engine, 0, &settings);
 * @endcode
 *
 * @param engine The engine.
 * @param group The group's index in `sw_engine_options::groups`.
 * @param[out] optimizer Receives the settings. Initialize it first with the macro of any algorithm,
 *     which sets its `struct_size`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_get_optimizer(const sw_engine* engine, size_t group,
                                         sw_optimizer* optimizer);

/**
 * Changes a parameter group's optimizer settings, from the next update on.
 *
 * This call is not collective, but every rank must set the same values. It is never captured in a
 * CUDA graph, and applies to the replays that are launched after it.
 *
 * @param engine The engine.
 * @param group The group's index in `sw_engine_options::groups`.
 * @param optimizer The new settings. The algorithm is fixed at creation, and so is whether SGD has
 *     momentum.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_set_optimizer(sw_engine* engine, size_t group,
                                         const sw_optimizer* optimizer);

/**
 * Takes an optimizer step: `sw_engine_norm()` followed by `sw_engine_update()`.
 *
 * This call is collective. It can return the errors of both.
 *
 * @param engine The engine.
 * @param clipping How to clip the gradients, or `NULL` for no clipping.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_step(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/**
 * Computes the norm of the whole gradient, and adjusts the loss scale.
 *
 * This call is collective. `sw_engine_update()` or `sw_engine_skip()` must follow.
 *
 * @param engine The engine.
 * @param[out] norm Device memory that receives the norm, or `NULL`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error. The error is `SW_ERROR_DIVERGED` if an earlier step has reached
 *     `max_skips` or `min_loss_scale`. The call checks the last step. On a GPU or a host stream it
 *     checks the eighth last, so that the host need not wait.
 */
SW_API sw_status sw_engine_norm(sw_engine* engine, double* norm, sw_stream stream);

/**
 * Makes the shards of `"grad"` the averaged, unscaled and clipped gradient, for an external
 * optimizer.
 *
 * Call it after `sw_engine_norm()`. Then step the `"master"` shards of the `SW_EXTERNAL` groups,
 * and call `sw_engine_update()` with no clipping. This call is collective, and every rank must do
 * the same.
 *
 * @param engine The engine.
 * @param clipping How to clip the gradients, or `NULL` for no clipping.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_clip(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/**
 * Clips the gradients, updates every rank's weights, and discards the gradients.
 *
 * If a gradient is inf or NaN on any rank, all ranks leave the weights and the optimizer state as
 * they are. This call is collective, and comes after `sw_engine_norm()`. No unit may be acquired.
 *
 * @param engine The engine.
 * @param clipping How to clip the gradients, or `NULL` for no clipping.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error. The error is `SW_ERROR_ORDER`, once, if the ranks have written
 *     different weights, or if weights or master shards were written where that is not allowed. On
 *     a GPU or a host stream that error comes up to eight updates late, or from the first call that
 *     waits for the engine.
 */
SW_API sw_status sw_engine_update(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/**
 * Abandons this step, and discards any gradients and `sw_engine_add_weight()` counts that it has.
 *
 * This call is collective, and comes between passes or in place of an update. Writes to shards
 * since `sw_engine_clip()` are not undone.
 *
 * @param engine The engine.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_skip(sw_engine* engine, sw_stream stream);

/**
 * Declares that this rank is done with the last step's gradients, so that their memory can be
 * reused.
 *
 * The rank may not read or edit `"grad/sum"` again until a pass has reduced. This call is not
 * collective, and does nothing in a step that has begun.
 *
 * The activations can have that memory once all ranks have made the call. This applies at stage 3
 * on the host, if each rank has its own shard and all ranks are on one machine.
 *
 * @param engine The engine.
 * @param stream The work that is now on this stream may still use the gradients.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_free_grads(sw_engine* engine, sw_stream stream);

/**
 * Orders a stream and the engine's work with each other, in both directions.
 *
 * The stream waits for the engine's work so far, and the engine's later work waits for what is now
 * on the stream. On a GPU the host does not wait. This call is not collective.
 *
 * Call it before and after a collective of your own to keep that from running beside the engine's
 * collectives, as NCCL requires of two communicators.
 *
 * @param engine The engine.
 * @param stream The stream to order.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_join(sw_engine* engine, sw_stream stream);

/** What happened in a step, as `sw_engine_wait()` reports it. */
typedef struct sw_step_report {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The norm of the averaged and unscaled gradient, before clipping. */
  double norm;
  /** 1 if the norm is not finite, and otherwise 0. */
  int32_t overflow;
  /** 1 if the update changes nothing, because of an overflow or a total weight of zero. */
  int32_t skipped;
  /** What the summed gradient was divided by, besides the loss scale. */
  double weight;
  /** The loss scale for the next step. */
  double loss_scale;
  /**
   * An array of the caller's that receives a byte for each parameter. The byte is 1 if the
   * parameter takes this step, and 0 if the step is skipped or no rank had a gradient for it.
   * Default: `NULL`, which asks for no such array.
   */
  uint8_t* stepped;
} sw_step_report;

/** Initializes an `sw_step_report` for `sw_engine_wait()` to fill in. */
#define SW_STEP_REPORT_INIT \
  { sizeof(sw_step_report), 0.0, 0, 0, 0.0, 0.0, NULL }

/**
 * Waits for the engine's work so far, and optionally reports on the latest step.
 *
 * The communicator's timeout applies. This call is not collective.
 *
 * @param engine The engine.
 * @param[in,out] report Receives the report of the latest `sw_engine_step()` or `sw_engine_norm()`.
 *     This argument may be `NULL`.
 * @return `SW_OK` or an error. For steps that a CUDA graph has replayed, it is this call that
 *     returns `SW_ERROR_DIVERGED`.
 */
SW_API sw_status sw_engine_wait(sw_engine* engine, sw_step_report* report);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_ENGINE_H_ */
