/* The engine: data-parallel training with sharded optimizer state and gradients.
 *
 * A step is one or more backward passes, then an update:
 *
 *     for each parameter, in any order:  grad_buffer or add_grad, any number of times; grad_ready
 *     backward_end
 *     step                               or: norm, then update or skip
 *
 * Gradients are averaged over the ranks and summed over the passes. A parameter is named by its
 * index in the array given at creation. A call out of order returns `SW_ERROR_ORDER` and changes
 * nothing. */
#ifndef SHARDWISE_ENGINE_H_
#define SHARDWISE_ENGINE_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"
#include "shardwise/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_engine sw_engine;

/** A parameter. Zero the fields that you do not set. */
typedef struct sw_param {
  /** Unique and not empty. */
  const char* name;
  /** Of weights and gradients: fp32, or bf16 or fp16 over an fp32 master copy. */
  sw_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  /** Initial values, in host or device memory; `NULL` means zeros. Only rank 0's are read. */
  void* data;
  /** Its index in the options' `groups`. */
  size_t group;
} sw_param;

typedef struct sw_engine_options {
  size_t struct_size;
  /** 0 shards nothing, 1 the optimizer state, and 2 the gradients too. */
  int32_t stage;
  /** If set, each parameter's `data` is device memory that lives as long as the engine, and
   *  receives the weights at creation and after every update. */
  int32_t write_back;
  /** Gradients are reduced in buckets of at most this size, formed from the last parameter to the
   *  first. List the parameters in the order of the forward pass. */
  size_t bucket_bytes;
  /** The `p` of the gradient norm, above 0 or `INFINITY`. */
  double norm_type;
  /** `NULL`: one group, with AdamW's defaults. */
  const sw_optimizer* groups;
  size_t group_count;
  /** The initial values are read after the work now on this stream. */
  sw_stream stream;
} sw_engine_options;

#define SW_ENGINE_OPTIONS_INIT \
  { sizeof(sw_engine_options), 2, 0, 25 << 20, 2.0, NULL, 0, NULL }

/** Creates an engine on the communicator's device, with rank 0's initial values on every rank.
 *
 *  Collective and blocking. If the ranks' parameters or options differ, all get an error that names
 *  the first difference. The engine communicates apart from `comm`, which stays free for the
 *  caller's collectives at any time and may be destroyed first. */
SW_API sw_status sw_engine_create(sw_comm* comm, const sw_param* params, size_t count,
                                  size_t stride, const sw_engine_options* options,
                                  sw_engine** engine);

/** Waits for the engine's queued work, unless it has failed, and frees it. Not collective. */
SW_API void sw_engine_destroy(sw_engine* engine);

/** A parameter's whole weights, in the engine's memory and aligned to 128 bytes. The address never
 *  changes. Reads must be ordered with the stream of an update, before it or after it. */
SW_API sw_status sw_engine_weights(sw_engine* engine, size_t param, const void** weights);

/** Lends the buffer for a parameter's gradient, for work on `stream`, until its `grad_ready`.
 *
 *  With `add` NULL the buffer is zeroed at its first use in a pass, and the caller adds to it.
 *  Otherwise nothing is zeroed, and `*add` tells whether the caller must add (1) or overwrite every
 *  element (0), like the beta of a matrix product. */
SW_API sw_status sw_engine_grad_buffer(sw_engine* engine, size_t param, void** grad, int* add,
                                       sw_stream stream);

/** Adds a tensor of the caller's, of any of the three float types, to a parameter's gradient. */
SW_API sw_status sw_engine_add_grad(sw_engine* engine, size_t param, const void* grad,
                                    sw_dtype dtype, sw_stream stream);

/** Declares that a parameter's gradient for this pass is complete once the work now on `stream` is
 *  done. Full buckets are reduced in the background while the backward pass goes on. Ranks may
 *  report their parameters in different orders. */
SW_API sw_status sw_engine_grad_ready(sw_engine* engine, size_t param, sw_stream stream);

/** Ends a backward pass: every gradient is ready, and one that was not given counts as zero. A
 *  parameter for which no rank gives any is left out of the step. Collective. */
SW_API sw_status sw_engine_backward_end(sw_engine* engine, sw_stream stream);

/** Changes a group's settings from the next update on, to the same on every rank. The algorithm is
 *  fixed at creation, and so is whether SGD has momentum. */
SW_API sw_status sw_engine_set_optimizer(sw_engine* engine, size_t group,
                                         const sw_optimizer* optimizer);

/** `sw_engine_norm`, then `sw_engine_update`. */
SW_API sw_status sw_engine_step(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/** Completes the gradient's norm and, unless `norm` is NULL, stores it there in device memory.
 *  Collective. An update or a skip must follow. */
SW_API sw_status sw_engine_norm(sw_engine* engine, double* norm, sw_stream stream);

/** Clips the gradients, updates every rank's weights and forgets the gradients. If a gradient is
 *  inf or NaN on any rank, all ranks leave weights and optimizer state as they are. Collective. */
SW_API sw_status sw_engine_update(sw_engine* engine, const sw_clipping* clipping, sw_stream stream);

/** Forgets the gradients in place of an update. Every rank must do the same. */
SW_API sw_status sw_engine_skip(sw_engine* engine);

typedef struct sw_step_report {
  size_t struct_size;
  /** Of the averaged gradient, before clipping. */
  double norm;
  /** 1 if the norm is not finite, so that the update changes nothing. */
  int64_t overflow;
} sw_step_report;

#define SW_STEP_REPORT_INIT \
  { sizeof(sw_step_report), 0.0, 0 }

/** Waits, with the communicator's deadline, for the engine's work so far. Then, unless `report` is
 *  NULL, fills it in for the latest `sw_engine_step` or `sw_engine_norm`. */
SW_API sw_status sw_engine_wait(sw_engine* engine, sw_step_report* report);

/** The bytes that an engine holds on one rank. */
typedef struct sw_memory_report {
  size_t struct_size;
  size_t weights;
  /** Buffers for whole gradients, and the reduced fp32 shard. */
  size_t gradients;
  /** Master weights and moments. */
  size_t optimizer;
} sw_memory_report;

#define SW_MEMORY_REPORT_INIT \
  { sizeof(sw_memory_report), 0, 0, 0 }

SW_API sw_status sw_engine_memory(const sw_engine* engine, sw_memory_report* report);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_ENGINE_H_ */
