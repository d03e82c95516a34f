/* The engine: data-parallel training with sharded optimizer state, gradients and weights.
 *
 * A step is one or more passes, then an update:
 *
 *     for each unit:            acquire; forward; release
 *     for each unit, reversed:  acquire; backward; release
 *         for each gradient:        grad_buffer or add_grad, any number of times; grad_ready
 *     backward_end
 *     step                      or: norm, then update or skip
 *
 * Only stage 3 needs acquire and release, but the same loop runs at every stage. Gradients are
 * averaged over the ranks and summed over the passes, in which the ranks may use different units.
 * A parameter is named by its index in the array given at creation. A call out of order returns
 * `SW_ERROR_ORDER` and changes nothing. */
#ifndef SHARDWISE_ENGINE_H_
#define SHARDWISE_ENGINE_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"
#include "shardwise/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_engine sw_engine;

typedef enum sw_role {
  /** fp32, or bf16 or fp16 over an fp32 master copy. Its gradients have the same type. */
  SW_TRAINED = 0,
  /** Weights of any type that have no gradient and no optimizer state. */
  SW_FROZEN = 1,
  /** A tensor of any type that the model itself changes, such as a running mean. It is not
   *  sharded, and stays in `data`, which is device memory that lives as long as the engine. */
  SW_BUFFER = 2,
  /** As `SW_FROZEN`, for bf16 or fp16 weights that were rounded from fp32. The fp32 values stay as
   *  a sharded "master", which is what checkpoints hold. */
  SW_FROZEN_WITH_MASTER = 3,
  SW_ROLE_32_BITS = 0x7FFFFFFF
} sw_role;

/** A parameter. Zero the fields that you do not set. */
typedef struct sw_param {
  /** In UTF-8, unique and not empty. */
  const char* name;
  sw_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  /** Initial values, in host or device memory; `NULL` means zeros. Only rank 0's are read. */
  void* data;
  /** Its index in the options' `groups`. */
  size_t group;
  /** The parameters that one piece of the model uses share a unit, whatever their types and roles.
   *  Number the units from 0 in the order of the forward pass. */
  size_t unit;
  /** The name of an earlier parameter that is the same tensor, in this unit or another. The two
   *  agree in type, shape, role and group, and the gradients given for them add up. Its `data` is
   *  `NULL` or the same. */
  const char* tied_to;
  sw_role role;
  int32_t reserved; /**< 0. */
} sw_param;

/** A dynamic loss scale. It is multiplied by `backoff` after a step with inf or NaN, and by
 *  `growth` after `interval` steps in a row without. */
typedef struct sw_scaler {
  size_t struct_size;
  double initial;
  double growth;
  double backoff;
  int64_t interval;
} sw_scaler;

#define SW_SCALER_INIT \
  { sizeof(sw_scaler), 65536.0, 2.0, 0.5, 2000 }

/** Stands for memory that is not the weights of a unit. */
#define SW_NO_UNIT ((size_t)-1)

/** A framework's allocator of device memory. The engine takes its passing buffers from it, so that
 *  neither holds free memory that the other lacks: gathered weights, whole gradients and scopes.
 *
 *  It is called on the thread and with the stream of the engine call that needs it, until
 *  `sw_engine_destroy` returns. It must not call the engine. */
typedef struct sw_allocator {
  size_t struct_size;
  void* context;
  /** Gives memory, aligned to 16 bytes, that work on `stream` may use from now on. At stage 3
   *  `unit` is the unit whose weights will be gathered there, ahead of its acquire or during it;
   *  otherwise it is `SW_NO_UNIT`. A failure in the middle of a pass fails the engine. */
  sw_status (*allocate)(void* context, size_t bytes, size_t unit, sw_stream stream, void** data);
  /** Takes it back. Work that is queued on `stream` from now on may reuse it. */
  void (*release)(void* context, void* data, size_t unit, sw_stream stream);
  /** Returns cached memory to the device. It is called before the engine allocates memory that its
   *  peers address, which it must do itself. May be `NULL`. */
  void (*trim)(void* context);
} sw_allocator;

#define SW_ALLOCATOR_INIT \
  { sizeof(sw_allocator), NULL, NULL, NULL, NULL }

/** Stands for the type that each gradient has. */
#define SW_OWN_DTYPE (-1)

typedef struct sw_engine_options {
  size_t struct_size;
  /** 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights too. */
  int32_t stage;
  /** Hybrid sharding: runs of this many ranks share the shards, and each run holds a replica.
   *  0 means all ranks. */
  int32_t shard_ranks;

  /** Their `struct_size` is their stride. `NULL`: one group, with AdamW's defaults. */
  const sw_optimizer* groups;
  size_t group_count;
  /** The `p` of the gradient norm, above 0 or `INFINITY`. */
  double norm_type;
  /** `NULL`: no loss scale. */
  const sw_scaler* scaler;
  /** The `sw_dtype` in which gradients travel. They are summed in fp32 whatever it is, and so
   *  NCCL carries them as fp32 once they are rounded to it. */
  int32_t wire_dtype;
  /** If set, the summed gradient is divided by the total from `sw_engine_add_weight`, and not by
   *  the number of ranks. */
  int32_t weighted;
  /** If set, `sw_engine_backward_end` refuses once to end a pass that lacks a gradient, and names
   *  the parameter. */
  int32_t strict;
  /** If set, every trained parameter is frozen, and there is no backward pass. Stages 0 and 3. */
  int32_t inference;

  /** Keeps master weights and optimizer state in pinned host memory, where the host's kernels
   *  update them while the calling thread waits. No effect on an engine on the host. */
  int32_t move_params_to_cpu;
  /** Keeps the reduced gradients there too. */
  int32_t move_grads_to_cpu;

  /** Stages 0 to 2. Gradients are reduced in buckets of at most this size. */
  size_t bucket_bytes;
  /** Stages 0 to 2. Every parameter's index, in the order in which gradients are expected, as from
   *  `sw_engine_grad_order`. Buckets are formed in this order. `NULL`: from last to first. */
  const size_t* grad_order;
  /** Stages 0 to 2. If set, each parameter's `data` is device memory that lives as long as the
   *  engine, and receives the weights at creation and whenever they change. What you write to it
   *  between updates counts, in place of writes to the engine's own memory. */
  int32_t write_back;

  /** Stage 3. If 0, a unit stays whole, and is gathered only once in each step. */
  int32_t reshard_after_forward;
  /** Stage 3. Unless `NULL`, that setting for each unit up to the highest. */
  const int32_t* reshard_units;
  /** Stage 3. Gathers the next unit while this one is in use. */
  int32_t prefetch;

  /** For debugging: fills released weights and reduced gradient buffers with NaN. */
  int32_t poison;
  /** The initial values are read after the work now on this stream. */
  sw_stream stream;
  /** `NULL`: the engine keeps pools of its own. The struct is copied. */
  const sw_allocator* allocator;

  /** So many skipped steps in a row are `SW_ERROR_DIVERGED`. Those after which the loss scale falls
   *  do not count. 0 is 20. */
  int64_t max_skips;
  /** So is an overflow once the loss scale has fallen to this. In a `weighted` engine the scale is
   *  taken times a rank's mean weight. 0 is 1, or 1/256 of the first scale if that is less. */
  double min_loss_scale;

  /** For a framework that itself takes care of writes to shards, and to the memory that it names in
   *  `sw_engine_acquire`, as it must then do on all ranks or on none. The engine does not look for
   *  those writes. */
  int32_t trusts_writes;
  int32_t reserved; /**< 0. */

  /** 8 keeps the moments in 8 bits. A 16-bit weight then has an 8-bit correction in place of its
   *  fp32 master, and its summed gradient is kept in bf16. No group may be `SW_EXTERNAL`.
   *  0 is 32. */
  int32_t state_bits;
  /** `SW_CODEC_INT8` or `SW_CODEC_INT4` encodes the gradients and weights that cross between
   *  machines. The weights of a pass then only approximate the masters: up to stage 2 they follow
   *  them by encoded differences, and stage 3 gathers them in 8 bits, except for vectors of up to
   * 65,536 elements. No effect on one machine. */
  sw_codec compress;
} sw_engine_options;

#define SW_ENGINE_OPTIONS_INIT                                                                  \
  {                                                                                             \
    sizeof(sw_engine_options), 2, 0, NULL, 0, 2.0, NULL, SW_OWN_DTYPE, 0, 0, 0, 0, 0, 25 << 20, \
        NULL, 0, 1, NULL, 1, 0, NULL, NULL, 0, 0.0, 0, 0, 0, SW_CODEC_NONE                      \
  }

/** A preset is a name for a stage and its settings. Both give `NULL` past the last one. */
SW_API const char* sw_preset_name(size_t index);
SW_API const char* sw_preset_description(size_t index);

/** Sets `stage`, `reshard_after_forward`, `prefetch` and the two `move_..._to_cpu`. */
SW_API sw_status sw_preset_apply(const char* name, sw_engine_options* options);

/** Creates an engine on the communicator's device, with rank 0's initial values on every rank.
 *
 *  Collective and blocking. If the ranks' parameters or options differ, all get an error that names
 *  the first difference; only `strict`, `poison`, `write_back` and `allocator` are each rank's own.
 *  The engine communicates apart from `comm`, which stays free for the caller's collectives and for
 *  other engines, and may be destroyed first. */
SW_API sw_status sw_engine_create(sw_comm* comm, const sw_param* params, size_t count,
                                  size_t stride, const sw_engine_options* options,
                                  sw_engine** engine);

/** Waits for the engine's queued work, unless it has failed, and frees it. Not collective.
 *
 *  Other ranks may still read this one's shards. So on GPUs and between machines these stay until
 *  all ranks have destroyed the engine, and a process that exits with status 0 waits for that, or
 *  until nobody has read them for the length of the timeout. */
SW_API void sw_engine_destroy(sw_engine* engine);

/* Weights */

typedef enum sw_pass { SW_FORWARD = 0, SW_BACKWARD = 1, SW_PASS_32_BITS = 0x7FFFFFFF } sw_pass;

/** Makes a unit's weights whole for work on `stream`, until the matching release. Acquires may nest
 *  and repeat, for one unit or for several.
 *
 *  At stage 3 it needs no other rank, unless the shard group's GPUs are on several machines or
 *  cannot map each other's memory. There all its ranks must make the same acquires and releases.
 *  The weights go to `into`, which is `unit_bytes` of device memory (see `sw_engine_locate`),
 *  aligned to 8 bytes and needed until the release. If that is `NULL` they go to the engine's pool,
 *  or on one host are read where their owners keep them.
 *  `*address`, unless `address` is `NULL`, says where they are. At the other stages `into` must be
 *  `NULL`, and `*address` becomes `NULL`. */
SW_API sw_status sw_engine_acquire(sw_engine* engine, size_t unit, sw_pass pass, void* into,
                                   void** address, sw_stream stream);

/** Gives a unit back once the work now on `stream` is done. At stage 3 the last release frees
 *  its weights, and the last one for `SW_BACKWARD` lets its gradients be reduced.
 *
 *  An `inference` engine has no update to report a write to the weights. There this call does, with
 *  `SW_ERROR_ORDER`, after it has released the unit. On a GPU or a host stream it does so up to
 *  eight passes late. */
SW_API sw_status sw_engine_release(sw_engine* engine, size_t unit, sw_pass pass, sw_stream stream);

/** A parameter's whole weights, at a multiple of 64 elements in the engine's memory. Up to stage 2
 *  what every rank writes to them between updates counts, for the master weights too. At stage 3
 *  or with `write_back`, write to them only in a writable scope of `sw_engine_gather_begin`.
 *  `sw_engine_update` reports other writes, and writes that differ among the ranks.
 *
 *  At stage 3 its unit must be acquired or in such a scope, and the address holds for that time. At
 *  the other stages it never changes, and reads outside an acquire must be ordered with the stream
 *  of an update, before it or after it. */
SW_API sw_status sw_engine_weights(sw_engine* engine, size_t param, void** weights);

/** Where a parameter lies in its unit at stage 3. */
SW_API sw_status sw_engine_locate(const sw_engine* engine, size_t param, size_t* offset_bytes,
                                  size_t* unit_bytes);

/** Gives every `SW_BUFFER` rank 0's values. Collective. */
SW_API sw_status sw_engine_sync_buffers(sw_engine* engine, sw_stream stream);

/* Gradients */

/** Lends the buffer for a parameter's gradient, for work on `stream`, until its `grad_ready` or
 *  the end of the pass. At stage 3 its unit must be acquired for `SW_BACKWARD`, and the loan ends
 *  with that too.
 *
 *  With `add` NULL the caller adds to the buffer, which is zeroed if it has no gradient yet.
 *  Otherwise nothing is zeroed, and `*add` tells whether the caller must add (1) or overwrite every
 *  element (0), like the beta of a matrix product. */
SW_API sw_status sw_engine_grad_buffer(sw_engine* engine, size_t param, void** grad, int* add,
                                       sw_stream stream);

/** Adds a tensor of the caller's, of any of the three float types, to a parameter's gradient. */
SW_API sw_status sw_engine_add_grad(sw_engine* engine, size_t param, const void* grad,
                                    sw_dtype dtype, sw_stream stream);

/** Declares that a parameter's gradient is complete once the work now on `stream` is done; a tied
 *  one needs this under each name. At stages 0 to 2, full buckets are reduced in the background
 *  while the backward pass goes on. Ranks may report their parameters in different orders. */
SW_API sw_status sw_engine_grad_ready(sw_engine* engine, size_t param, sw_stream stream);

/** An item for `sw_engine_add_grads`. */
typedef struct sw_gradient {
  size_t param;
  /** `NULL` adds nothing, as for the further names of a tied parameter. */
  const void* data;
  sw_dtype dtype;
  /** If set, the gradient is then declared ready. */
  int32_t is_ready;
} sw_gradient;

/** Does what `sw_engine_add_grad` and `sw_engine_grad_ready` would for each item in turn, but with
 *  one launch for each bucket and not for each tensor. `stride` is `sizeof(sw_gradient)`. */
SW_API sw_status sw_engine_add_grads(sw_engine* engine, const sw_gradient* grads, size_t count,
                                     size_t stride, sw_stream stream);

/** Tells which gradients are reduced together, and so are best given together: those with the same
 *  `*bucket`. At stage 3 it is the parameter's unit. */
SW_API sw_status sw_engine_grad_bucket(const sw_engine* engine, size_t param, size_t* bucket);

/** Ends a backward pass: every gradient is ready, and one that was not given counts as zero. A
 *  parameter for which no rank gives any is left out of the step.
 *
 *  Collective. At stages 0 to 2 the first one that reduces blocks, while the ranks agree to reduce
 *  in the order that this pass had. At stage 3 each one that reduces waits for the other ranks to
 *  call it, but not for a GPU. */
SW_API sw_status sw_engine_backward_end(sw_engine* engine, sw_stream stream);

/** That order: `order` gets every parameter's index, the same on all ranks. */
SW_API sw_status sw_engine_grad_order(const sw_engine* engine, size_t* order);

/** Tells which parameters have had a gradient on any rank in this step. `used` has a byte for each
 *  parameter: set those that you ask about, and the call clears the ones that have had none.
 *
 *  Collective, between passes. It blocks only if this rank has had none for one of them. */
SW_API sw_status sw_engine_find_used(sw_engine* engine, uint8_t* used, sw_stream stream);

/** Stores, for each parameter, the norm of the tensor "grad/sum" (see state.h) in `norms`, which is
 *  device memory. Their order is `norm_type`, and they are as of the last pass that reduced or the
 *  last `sw_engine_norm`. It needs no other rank and no pass over the gradients. */
SW_API sw_status sw_engine_grad_norms(sw_engine* engine, double* norms, sw_stream stream);

/** Lets work on `stream` write to the shards of "grad/sum", alike on every replica, until the next
 *  pass or norm. No rank may read that tensor meanwhile. Collective, between passes.
 *
 *  After `sw_engine_norm` that must be called again. In a step that has reduced nothing yet, the
 *  last step's sums become this one's. Unless `used` is NULL, it has a byte for each parameter,
 * which says from now on whether this rank has had a gradient for it. */
SW_API sw_status sw_engine_edit_grads(sw_engine* engine, const uint8_t* used, sw_stream stream);

/** Forgets what this rank has given for a parameter in the passes with `sync` 0, between passes. */
SW_API sw_status sw_engine_drop_grad(sw_engine* engine, size_t param, sw_stream stream);

/** For programs in which a rank's forward pass may fail while the others go on to the backward
 * pass. Every rank calls this before each pass that reduces. `position` says how far the program
 * has come, alike on all ranks, such as by a count of its own collectives. It needs no other rank.
 */
SW_API sw_status sw_engine_announce_pass(sw_engine* engine, uint64_t position);

/** Tells whether another rank has announced a pass before `position` that this one has not. This
 *  rank must then announce and end one too, which may be empty. It needs no other rank to take
 *  part, but may block for a second to ask the other machines. */
SW_API sw_status sw_engine_has_missed_pass(sw_engine* engine, uint64_t position, int* missed);

/** With `sync` 0, passes add to whole fp32 gradients on this rank and reduce nothing, until a pass
 *  with `sync` 1, which may be empty and must come before the step. Call it between passes, on
 *  every rank. */
SW_API sw_status sw_engine_set_sync(sw_engine* engine, int sync);

/** For a `weighted` engine: adds to the number of samples or tokens that this step's losses were
 *  summed over, for each pass or once for all. A step whose total over passes and ranks is zero is
 *  skipped. */
SW_API sw_status sw_engine_add_weight(sw_engine* engine, double weight);

/** For ranks with different numbers of batches. Before each batch every rank says whether it has
 *  one, and `*any` becomes 0 when none has. Collective and blocking.
 *
 *  Until its next such call, a rank with no batch makes the same collective calls as the others,
 *  and its gradients and weights are discarded. `sw_engine_backward_end` and the step are enough,
 *  except where acquires need all ranks: there it runs the model on any input. */
SW_API sw_status sw_engine_next_batch(sw_engine* engine, int has_batch, int* any);

/** Ends that discarding, for a loop that is left before `*any` is 0. */
SW_API sw_status sw_engine_end_batches(sw_engine* engine);

/** The factor for the loss, in device memory that a step changes in the order of its stream. It is
 *  1 without a scaler. The address never changes. */
SW_API sw_status sw_engine_loss_scale(const sw_engine* engine, const float** scale);

/** For a loss scale of the caller's own, in an engine without a scaler: this step's gradients are
 *  divided by `*scale`, which is device memory and the same on every rank. Before the norm. */
SW_API sw_status sw_engine_unscale(sw_engine* engine, const float* scale, sw_stream stream);

/* Steps */

/** Changes a group's settings from the next update on, to the same on every rank. The algorithm is
 *  fixed at creation, and so is whether SGD has momentum. It is never captured in a CUDA graph, and
 *  applies to the replays that are launched after it. */
SW_API sw_status sw_engine_set_optimizer(sw_engine* engine, size_t group,
                                         const sw_optimizer* optimizer);

/** `sw_engine_norm`, then `sw_engine_update`. */
SW_API sw_status sw_engine_step(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/** Completes the gradient's norm and, unless `norm` is NULL, stores it there in device memory.
 *  Adjusts the loss scale. Collective. An update or a skip must follow.
 *
 *  It returns `SW_ERROR_DIVERGED` if an earlier step has reached `max_skips` or `min_loss_scale`:
 *  the last step, or on a GPU or a host stream the eighth last, so that the host need not wait. */
SW_API sw_status sw_engine_norm(sw_engine* engine, double* norm, sw_stream stream);

/** After `sw_engine_norm`, makes the shards of "grad" (see state.h) the averaged, unscaled and
 *  clipped gradient. The caller then steps the "master" shards of its `SW_EXTERNAL` groups, and
 *  calls `sw_engine_update` with no clipping. Every rank must do the same. */
SW_API sw_status sw_engine_clip(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/** Clips the gradients, updates every rank's weights and forgets the gradients. If a gradient is
 *  inf or NaN on any rank, all ranks leave weights and optimizer state as they are. Collective. No
 *  unit may be acquired.
 *
 *  It returns `SW_ERROR_ORDER`, once, if the ranks have written different weights, or if weights or
 *  master shards were written where that is not allowed. On a GPU or a host stream that comes up to
 *  eight updates late, or from the first call that waits for the engine. */
SW_API sw_status sw_engine_update(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/** Forgets the gradients and weights of this step, if there are any, between passes or in place of
 *  an update. Shards that were written since `sw_engine_clip` stay so. Collective. */
SW_API sw_status sw_engine_skip(sw_engine* engine, sw_stream stream);

/** Says that this rank is done with the last step's gradients, after the work now on `stream`. It
 *  may not read or edit "grad/sum" again until a pass has reduced. It needs no other rank, and does
 *  nothing in a step that has begun.
 *
 *  At stage 3 on the host, if each rank has its own shard and all are on one machine, the
 * activations can have that memory once all ranks have called this. */
SW_API sw_status sw_engine_free_grads(sw_engine* engine, sw_stream stream);

/** Makes `stream` wait for the engine's work so far, and the engine's later work wait for what is
 *  now on `stream`. On a GPU the host does not wait. Called before and after a collective of the
 *  caller's, it keeps that from running beside the engine's, as NCCL asks of two communicators. */
SW_API sw_status sw_engine_join(sw_engine* engine, sw_stream stream);

typedef struct sw_step_report {
  size_t struct_size;
  /** Of the averaged and unscaled gradient, before clipping. */
  double norm;
  /** 1 if the norm is not finite. */
  int32_t overflow;
  /** 1 if the update changes nothing, because of that or of a total weight of zero. */
  int32_t skipped;
  /** What the summed gradient was divided by, besides the loss scale. */
  double weight;
  /** For the next step. */
  double loss_scale;
  /** The caller's. Unless `NULL`, it receives for each parameter 1 if it takes this step, and 0 if
   *  the step is skipped or no rank had a gradient for it. */
  uint8_t* stepped;
} sw_step_report;

#define SW_STEP_REPORT_INIT \
  { sizeof(sw_step_report), 0.0, 0, 0, 0.0, 0.0, NULL }

/** Waits, with the communicator's deadline, for the engine's work so far. Then, unless `report` is
 *  NULL, fills it in for the latest `sw_engine_step` or `sw_engine_norm`. For steps that a graph
 *  has replayed, it is this call that returns `SW_ERROR_DIVERGED`. */
SW_API sw_status sw_engine_wait(sw_engine* engine, sw_step_report* report);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_ENGINE_H_ */
