/* Kernels over lists of the caller's tensors: flatten, norm, clip and optimizer updates.
 *
 * Arithmetic takes fp32, bf16 and fp16, in any mix; it is done in fp32 and rounded to nearest even.
 * Scalars passed by pointer are in the device's memory (on CUDA, pinned host memory will also do)
 * and are accessed in stream order, so nothing here makes the host wait for a GPU. */
#ifndef SHARDWISE_KERNELS_H_
#define SHARDWISE_KERNELS_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The device that kernels run on, and on the host their threads. */
typedef struct sw_context sw_context;

typedef struct sw_context_options {
  size_t struct_size;
  sw_device device;
  /** The GPU. -1: the calling thread's current one. */
  int32_t device_index;
  /** Host threads. 0: `SHARDWISE_THREADS`, or this rank's share of the cores. */
  int64_t threads;
} sw_context_options;

#define SW_CONTEXT_OPTIONS_INIT \
  { sizeof(sw_context_options), SW_DEVICE_HOST, -1, 0 }

SW_API sw_status sw_context_create(const sw_context_options* options, sw_context** context);

/** Lists made from the context stay usable. */
SW_API void sw_context_destroy(sw_context* context);

/** Contiguous elements that the caller owns. */
typedef struct sw_tensor {
  void* data;
  size_t count;
  sw_dtype dtype;
  int32_t reserved; /**< 0. */
} sw_tensor;

/** Sorts tensors, in their order, into buckets of one type and at most `max_bytes`; a larger tensor
 *  gets a bucket to itself. `buckets[i]` becomes tensor `i`'s bucket, numbered from 0 by first use.
 *  `data` is ignored. */
SW_API sw_status sw_assign_buckets(const sw_tensor* tensors, size_t count, size_t stride,
                                   size_t max_bytes, size_t* buckets, size_t* bucket_count);

/** A way to store floats in fewer bits. Each block of 64 values becomes a record: a code for each
 *  value, and then the block's largest magnitude as an fp32 scale, which is at least 2^-90. */
typedef enum sw_codec {
  SW_CODEC_NONE = 0,
  /** `scale * code / 127`, with a signed byte for each code. */
  SW_CODEC_INT8 = 1,
  /** `scale * code / 7`. Byte `i` has code `i` in its low half, and code `i + 32` in its high. */
  SW_CODEC_INT4 = 2,
  /** `scale * (code / 127)^2` with the sign of the code. An engine's 8-bit first moment. */
  SW_CODEC_SQUARE_ROOT = 3,
  /** `scale * (code / 255)^4`, for values that are not negative; only zero gets code 0. An engine's
   *  8-bit second moment. */
  SW_CODEC_FOURTH_ROOT = 4,
  SW_CODEC_32_BITS = 0x7FFFFFFF
} sw_codec;

/** The size of the records of `count` values: 68 bytes for each block begun, or 36 in 4 bits. */
SW_API sw_status sw_encoded_bytes(sw_codec codec, size_t count, size_t* bytes);

/** Gives each value the nearest code, with the same bits on every device. `records` is aligned to 4
 *  bytes. A block with a NaN or an infinity decodes to NaN throughout, except that
 *  `SW_CODEC_FOURTH_ROOT` takes an infinity as the largest finite value. */
SW_API sw_status sw_encode(sw_context* context, const void* values, size_t count, sw_dtype dtype,
                           sw_codec codec, void* records, sw_stream stream);

/** The reverse. */
SW_API sw_status sw_decode(sw_context* context, void* values, size_t count, sw_dtype dtype,
                           sw_codec codec, const void* records, sw_stream stream);

/** A table of tensors, built once and kept on the device, with scratch memory for the kernels.
 *  Calls on one list must not run at the same time on different streams. */
typedef struct sw_tensor_list sw_tensor_list;

/** The tensors must not overlap. In a flat buffer each will start at a multiple of `alignment`
 *  elements: 1 packs them, and 0 means as many as put every tensor on a 16-byte boundary. */
SW_API sw_status sw_tensor_list_create(sw_context* context, const sw_tensor* tensors, size_t count,
                                       size_t stride, size_t alignment, sw_tensor_list** list);

/** Work that is still queued on the list finishes normally. */
SW_API void sw_tensor_list_destroy(sw_tensor_list* list);

/** Where tensor `index` starts in a flat buffer, in elements. The number of tensors as `index`
 *  gives the length of the buffer. */
SW_API sw_status sw_tensor_list_offset(const sw_tensor_list* list, size_t index, size_t* offset);

/** `flat = scale * tensors` with zeros between them, or `flat += scale * tensors` if `accumulate`.
 *
 *  Types other than the three floats can be copied, but not cast, scaled or accumulated. */
SW_API sw_status sw_flatten(sw_tensor_list* list, void* flat, sw_dtype flat_dtype, double scale,
                            int accumulate, sw_stream stream);

/** `tensors = scale * flat`, or `tensors += scale * flat` if `accumulate`. */
SW_API sw_status sw_unflatten(sw_tensor_list* list, const void* flat, sw_dtype flat_dtype,
                              double scale, int accumulate, sw_stream stream);

/** The `p`-norm of all the elements together, summed in fp64, for any `p` above 0 or `INFINITY`.
 *  It is NaN if an element is, and else infinite if an element is. Finite elements do not overflow
 *  it for `p` of 1 or more.
 *
 *  With a communicator the lists are the shards of one gradient: the call is collective and every
 *  rank gets the norm of the whole. `NULL` gives this list's. */
SW_API sw_status sw_norm(sw_tensor_list* list, double p, double* norm, sw_comm* comm,
                         sw_stream stream);

/** Multiplies every element by `min(1, max_norm / (*norm + 1e-6))`, where `norm` is from `sw_norm`.
 *  If the norm is not finite, nothing changes. */
SW_API sw_status sw_clip_by_norm(sw_tensor_list* list, const double* norm, double max_norm,
                                 sw_stream stream);

/** Clamps every element to `[-max_value, max_value]`. A NaN stays. */
SW_API sw_status sw_clip_by_value(sw_tensor_list* list, double max_value, sw_stream stream);

typedef enum sw_algorithm {
  SW_ADAMW = 0,
  SW_ADAM = 1,
  SW_SGD = 2,
  /** For an engine's group that the caller steps; see `sw_engine_clip`. It has no settings. */
  SW_EXTERNAL = 3,
  SW_ALGORITHM_32_BITS = 0x7FFFFFFF
} sw_algorithm;

/** The settings of a parameter group. Meanings and defaults are those of `torch.optim`. */
typedef struct sw_optimizer {
  size_t struct_size;
  sw_algorithm algorithm;
  int32_t nesterov; /**< SGD. */
  double lr;
  double weight_decay;
  double beta1, beta2, eps;   /**< AdamW and Adam. */
  double momentum, dampening; /**< SGD. */
} sw_optimizer;

#define SW_ADAMW_INIT \
  { sizeof(sw_optimizer), SW_ADAMW, 0, 1e-3, 0.01, 0.9, 0.999, 1e-8, 0.0, 0.0 }
#define SW_ADAM_INIT \
  { sizeof(sw_optimizer), SW_ADAM, 0, 1e-3, 0.0, 0.9, 0.999, 1e-8, 0.0, 0.0 }
#define SW_SGD_INIT \
  { sizeof(sw_optimizer), SW_SGD, 0, 1e-3, 0.0, 0.9, 0.999, 1e-8, 0.0, 0.0 }
#define SW_EXTERNAL_INIT \
  { sizeof(sw_optimizer), SW_EXTERNAL, 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0 }

/** How an update clips gradients: by norm first, then by value. 0 turns either off. */
typedef struct sw_clipping {
  size_t struct_size;
  double max_norm;
  double max_value;
} sw_clipping;

#define SW_CLIPPING_INIT \
  { sizeof(sw_clipping), 0.0, 0.0 }

/** What `sw_update` works on. The lists are of one context and have tensors of the same counts. */
typedef struct sw_update_args {
  size_t struct_size;
  sw_tensor_list* params;
  /** Only read. */
  sw_tensor_list* grads;
  /** fp32, zero before the first step. Adam's first moment, or SGD's momentum (if it has any). */
  sw_tensor_list* moment1;
  /** fp32, zero before the first step. Adam's second moment. */
  sw_tensor_list* moment2;
  /** Optional. Receives the new parameters in its own types, when `params` are master weights. */
  sw_tensor_list* copies;
  /** The number of steps that each tensor has taken: zero at first, and counted by the update. */
  int64_t* steps;
  /** `sw_norm` of `grads` as they are. Needed to clip by norm. If it is given and not finite, the
   *  update is skipped and changes nothing. */
  const double* norm;
  /** Optional. The gradients, and their norm, are divided by it first. */
  const float* loss_scale;
} sw_update_args;

#define SW_UPDATE_ARGS_INIT \
  { sizeof(sw_update_args), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL }

/** One optimizer step in one pass over memory: unscale, clip, update and cast. */
SW_API sw_status sw_update(const sw_update_args* args, const sw_optimizer* optimizer,
                           const sw_clipping* clipping, sw_stream stream);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_KERNELS_H_ */
