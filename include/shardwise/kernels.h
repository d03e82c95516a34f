/**
 * @file
 * Kernels over the caller's tensors: flattening, norms, clipping, optimizer updates and codecs.
 *
 * Arithmetic takes fp32, bf16 and fp16 in any mix. It is done in fp32 and rounded to nearest even.
 *
 * Scalars that are passed by pointer are in the device's memory, or on CUDA in pinned host memory.
 * They are accessed in stream order, so no kernel makes the host wait for a GPU.
 *
 * No call in this header is collective, except for `sw_norm()` with a communicator.
 */
#ifndef SHARDWISE_KERNELS_H_
#define SHARDWISE_KERNELS_H_

#include "shardwise/comm.h"
#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The device on which kernels run, and on the host their threads. */
typedef struct sw_context sw_context;

/** The options of `sw_context_create()`. */
typedef struct sw_context_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The kind of device. Default: `SW_DEVICE_HOST`. */
  sw_device device;
  /** The index of the GPU. Default: -1, which is the calling thread's current GPU. */
  int32_t device_index;
  /**
   * The number of host threads. Default: 0, which takes `SHARDWISE_THREADS`, or else this rank's
   * share of the cores.
   */
  int64_t threads;
} sw_context_options;

/** Initializes an `sw_context_options` with the defaults. */
#define SW_CONTEXT_OPTIONS_INIT \
  { sizeof(sw_context_options), SW_DEVICE_HOST, -1, 0 }

/**
 * Creates a context for running kernels on one device.
 *
 * @param options The options, or `NULL` for the defaults.
 * @param[out] context Receives the context, which the caller frees with `sw_context_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_context_create(const sw_context_options* options, sw_context** context);

/**
 * Frees a context. Tensor lists that were made from it stay usable.
 *
 * @param context The context, or `NULL`.
 */
SW_API void sw_context_destroy(sw_context* context);

/** A tensor of contiguous elements that the caller owns. */
typedef struct sw_tensor {
  /** The address of the first element. */
  void* data;
  /** The number of elements. */
  size_t count;
  /** The type of the elements. */
  sw_dtype dtype;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_tensor;

/**
 * Assigns tensors, in their order, to buckets that each have one type and a limited size.
 *
 * @param tensors The tensors. Their `data` is ignored.
 * @param count The number of tensors.
 * @param stride `sizeof(sw_tensor)`.
 * @param max_bytes The largest size of a bucket. A larger tensor gets a bucket to itself.
 * @param[out] buckets Receives each tensor's bucket, in `count` entries. Buckets are numbered from
 *     0 in the order of their first use.
 * @param[out] bucket_count Receives the number of buckets.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_assign_buckets(const sw_tensor* tensors, size_t count, size_t stride,
                                   size_t max_bytes, size_t* buckets, size_t* bucket_count);

/**
 * A way to store floats in fewer bits.
 *
 * Each block of 64 values becomes a record. The record has a code for each value, followed by an
 * fp32 scale. The scale is the block's largest magnitude, but at least 2^-90.
 */
typedef enum sw_codec {
  /** The values are not encoded. */
  SW_CODEC_NONE = 0,
  /** A value is `scale * code / 127`, with a signed byte for each code. */
  SW_CODEC_INT8 = 1,
  /**
   * A value is `scale * code / 7`. Byte `i` has code `i` in its low half, and code `i + 32` in its
   * high half.
   */
  SW_CODEC_INT4 = 2,
  /**
   * A value is `scale * (code / 127)^2`, with the sign of the code. An engine keeps its 8-bit first
   * moment in this form.
   */
  SW_CODEC_SQUARE_ROOT = 3,
  /**
   * A value is `scale * (code / 255)^4`. Values must not be negative, and only zero gets code 0. An
   * engine keeps its 8-bit second moment in this form.
   */
  SW_CODEC_FOURTH_ROOT = 4,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_CODEC_32_BITS = 0x7FFFFFFF
} sw_codec;

/**
 * Gives the size of the records that encode a number of values.
 *
 * Each block, including a partial one, takes 68 bytes, or 36 bytes with `SW_CODEC_INT4`.
 *
 * @param codec The codec, which must not be `SW_CODEC_NONE`.
 * @param count The number of values.
 * @param[out] bytes Receives the size.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_encoded_bytes(sw_codec codec, size_t count, size_t* bytes);

/**
 * Encodes floats in fewer bits.
 *
 * Each value gets the nearest code, and the records have the same bits on every device. A block
 * with a NaN or an infinity decodes to NaN throughout, except that `SW_CODEC_FOURTH_ROOT` takes an
 * infinity as the largest finite value.
 *
 * @param context The context whose device holds both buffers.
 * @param values The values to encode.
 * @param count The number of values.
 * @param dtype The type of `values`: fp32, bf16 or fp16.
 * @param codec The codec, which must not be `SW_CODEC_NONE`.
 * @param[out] records Receives the records. It has the size that `sw_encoded_bytes()` gives, is
 *     aligned to 4 bytes, and does not overlap `values`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_encode(sw_context* context, const void* values, size_t count, sw_dtype dtype,
                           sw_codec codec, void* records, sw_stream stream);

/**
 * Decodes the records from `sw_encode()` into floats.
 *
 * @param context The context whose device holds both buffers.
 * @param[out] values Receives the values.
 * @param count The number of values.
 * @param dtype The type of `values`: fp32, bf16 or fp16.
 * @param codec The codec that made the records.
 * @param records The records, which are aligned to 4 bytes and do not overlap `values`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_decode(sw_context* context, void* values, size_t count, sw_dtype dtype,
                           sw_codec codec, const void* records, sw_stream stream);

/**
 * A table of tensors that is built once and kept on the device, with scratch memory for the
 * kernels.
 *
 * Calls on one list must not run at the same time on different streams.
 */
typedef struct sw_tensor_list sw_tensor_list;

/**
 * Creates a list of the caller's tensors for the kernels to work on.
 *
 * @param context The context whose device holds the tensors.
 * @param tensors The tensors, which must not overlap. The list keeps their addresses, and the
 *     caller still owns their memory.
 * @param count The number of tensors.
 * @param stride `sizeof(sw_tensor)`.
 * @param alignment In a flat buffer, each tensor starts at a multiple of this many elements. 1
 *     packs the tensors, and 0 puts every tensor on a 16-byte boundary.
 * @param[out] list Receives the list, which the caller frees with `sw_tensor_list_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_tensor_list_create(sw_context* context, const sw_tensor* tensors, size_t count,
                                       size_t stride, size_t alignment, sw_tensor_list** list);

/**
 * Frees a tensor list. Work that is still queued on it finishes normally.
 *
 * @param list The list, or `NULL`.
 */
SW_API void sw_tensor_list_destroy(sw_tensor_list* list);

/**
 * Tells where one tensor of a list starts in a flat buffer.
 *
 * @param list The list.
 * @param index The tensor's index. Pass the number of tensors to get the length of the buffer.
 * @param[out] offset Receives the offset in elements.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_tensor_list_offset(const sw_tensor_list* list, size_t index, size_t* offset);

/**
 * Copies or adds a list's tensors into one flat buffer, with a cast and a scale.
 *
 * Types other than fp32, bf16 and fp16 can be copied, but not cast, scaled or accumulated.
 *
 * @param list The tensors to read.
 * @param[in,out] flat The flat buffer, which is laid out as `sw_tensor_list_offset()` says.
 * @param flat_dtype The type of the flat buffer's elements.
 * @param scale The factor for each element.
 * @param accumulate If set, `flat += scale * tensors`. If 0, `flat = scale * tensors`, with zeros
 *     between the tensors.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_flatten(sw_tensor_list* list, void* flat, sw_dtype flat_dtype, double scale,
                            int accumulate, sw_stream stream);

/**
 * Copies or adds a flat buffer into a list's tensors, with a cast and a scale.
 *
 * Types other than fp32, bf16 and fp16 can be copied, but not cast, scaled or accumulated.
 *
 * @param list The tensors to write.
 * @param flat The flat buffer, which is laid out as `sw_tensor_list_offset()` says.
 * @param flat_dtype The type of the flat buffer's elements.
 * @param scale The factor for each element.
 * @param accumulate If set, `tensors += scale * flat`. If 0, `tensors = scale * flat`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_unflatten(sw_tensor_list* list, const void* flat, sw_dtype flat_dtype,
                              double scale, int accumulate, sw_stream stream);

/**
 * Computes the norm of all the elements of a list together, on one rank or over all ranks.
 *
 * The sum is taken in fp64. The norm is NaN if an element is NaN, and otherwise infinite if an
 * element is infinite. Finite elements do not overflow it if `p` is at least 1.
 *
 * @param list The tensors.
 * @param p The order of the norm, which is above 0 or `INFINITY`.
 * @param[out] norm Device memory that receives the norm.
 * @param comm `NULL` gives the norm of this list alone. With a communicator the call is collective:
 *     the ranks' lists are the shards of one gradient, and every rank gets the norm of the whole.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_norm(sw_tensor_list* list, double p, double* norm, sw_comm* comm,
                         sw_stream stream);

/**
 * Scales a list's tensors down so that their norm is at most a limit.
 *
 * Every element is multiplied by `min(1, max_norm / (*norm + 1e-6))`. If the norm is not finite,
 * nothing changes.
 *
 * @param list The tensors to clip.
 * @param norm The norm from `sw_norm()`, in device memory.
 * @param max_norm The limit, which must be above 0.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_clip_by_norm(sw_tensor_list* list, const double* norm, double max_norm,
                                 sw_stream stream);

/**
 * Clamps every element of a list to `[-max_value, max_value]`. A NaN stays NaN.
 *
 * @param list The tensors to clip.
 * @param max_value The limit, which must be above 0.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_clip_by_value(sw_tensor_list* list, double max_value, sw_stream stream);

/** An optimizer's algorithm. */
typedef enum sw_algorithm {
  /** Adam with decoupled weight decay, as in `torch.optim.AdamW`. */
  SW_ADAMW = 0,
  /** Adam, as in `torch.optim.Adam`. */
  SW_ADAM = 1,
  /** Stochastic gradient descent, as in `torch.optim.SGD`. */
  SW_SGD = 2,
  /**
   * An engine's group that the caller steps itself, and that has no settings. See
   * `sw_engine_clip()`.
   */
  SW_EXTERNAL = 3,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_ALGORITHM_32_BITS = 0x7FFFFFFF
} sw_algorithm;

/**
 * The optimizer settings of a parameter group.
 *
 * Start from `SW_ADAMW_INIT`, `SW_ADAM_INIT`, `SW_SGD_INIT` or `SW_EXTERNAL_INIT`. The meanings and
 * defaults are those of `torch.optim`.
 */
typedef struct sw_optimizer {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The algorithm, which the initializer sets. */
  sw_algorithm algorithm;
  /** If set, SGD uses Nesterov momentum. Default: 0. */
  int32_t nesterov;
  /** The learning rate. Default: 0.001. */
  double lr;
  /** The weight decay. Default: 0.01 for AdamW, and 0 for the others. */
  double weight_decay;
  /** The decay rate of the first moment in AdamW and Adam. Default: 0.9. */
  double beta1;
  /** The decay rate of the second moment in AdamW and Adam. Default: 0.999. */
  double beta2;
  /** The term that AdamW and Adam add to the denominator. Default: 1e-8. */
  double eps;
  /** The momentum factor of SGD. Default: 0. */
  double momentum;
  /** The dampening of SGD's momentum. Default: 0. */
  double dampening;
} sw_optimizer;

/** Initializes an `sw_optimizer` with the defaults of AdamW. */
#define SW_ADAMW_INIT \
  { sizeof(sw_optimizer), SW_ADAMW, 0, 1e-3, 0.01, 0.9, 0.999, 1e-8, 0.0, 0.0 }
/** Initializes an `sw_optimizer` with the defaults of Adam. */
#define SW_ADAM_INIT \
  { sizeof(sw_optimizer), SW_ADAM, 0, 1e-3, 0.0, 0.9, 0.999, 1e-8, 0.0, 0.0 }
/** Initializes an `sw_optimizer` with the defaults of SGD. */
#define SW_SGD_INIT \
  { sizeof(sw_optimizer), SW_SGD, 0, 1e-3, 0.0, 0.9, 0.999, 1e-8, 0.0, 0.0 }
/** Initializes an `sw_optimizer` for a group that the caller steps itself. */
#define SW_EXTERNAL_INIT \
  { sizeof(sw_optimizer), SW_EXTERNAL, 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0 }

/** How an update clips gradients: first by norm, and then by value. */
typedef struct sw_clipping {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The largest norm of the whole gradient. Default: 0, which does not clip by norm. */
  double max_norm;
  /** The largest magnitude of an element. Default: 0, which does not clip by value. */
  double max_value;
} sw_clipping;

/** Initializes an `sw_clipping` that clips nothing. */
#define SW_CLIPPING_INIT \
  { sizeof(sw_clipping), 0.0, 0.0 }

/**
 * The tensors and scalars on which `sw_update()` works.
 *
 * The lists must be of one context, and their tensors must have the same counts. The scalars are in
 * device memory. Every pointer is `NULL` by default.
 */
typedef struct sw_update_args {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The parameters to update. */
  sw_tensor_list* params;
  /** The gradients, which are only read. */
  sw_tensor_list* grads;
  /**
   * Adam's first moment, or the momentum of an SGD that has any. It is fp32, and zero before the
   * first step.
   */
  sw_tensor_list* moment1;
  /** Adam's second moment. It is fp32, and zero before the first step. */
  sw_tensor_list* moment2;
  /**
   * An optional list that receives the new parameters in its own types, for when `params` are
   * master weights.
   */
  sw_tensor_list* copies;
  /**
   * The number of steps that each tensor has taken. The counts start at zero, and the update
   * advances them.
   */
  int64_t* steps;
  /**
   * The result of `sw_norm()` for `grads` as they are, which clipping by norm needs. If it is given
   * and not finite, the update is skipped and changes nothing.
   */
  const double* norm;
  /** An optional loss scale, by which the gradients and their norm are divided first. */
  const float* loss_scale;
} sw_update_args;

/** Initializes an `sw_update_args` whose pointers are all `NULL`. */
#define SW_UPDATE_ARGS_INIT \
  { sizeof(sw_update_args), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL }

/**
 * Takes one optimizer step, which unscales, clips, updates and casts in one pass over memory.
 *
 * @param args The tensors and scalars.
 * @param optimizer The algorithm and its settings.
 * @param clipping How to clip the gradients, or `NULL` for no clipping.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_update(const sw_update_args* args, const sw_optimizer* optimizer,
                           const sw_clipping* clipping, sw_stream stream);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_KERNELS_H_ */
