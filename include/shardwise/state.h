/**
 * @file
 * Access to an engine's weights and optimizer state: a shard, a whole tensor, or all that a rank
 * holds.
 *
 * The tensors of a trained parameter have these names, and those from `sw_engine_add_state()`:
 *
 * - `"weights"` has the parameter's type.
 * - `"master"` is the weights in fp32. Setting either it or `"weights"` sets both.
 * - `"moment1"` is Adam's first moment or SGD's momentum, in fp32.
 * - `"moment2"` is Adam's second moment, in fp32.
 * - `"grad"` is the gradient in fp32. It exists between `sw_engine_clip()` and the update.
 * - `"step"` is one int64, the number of steps that the parameter has taken. It has no shards.
 *
 * A frozen parameter or a buffer has only `"weights"`, and with `SW_FROZEN_WITH_MASTER` also
 * `"master"`. `sw_engine_read()` takes three more names:
 *
 * - `"weights/pass"` is the weights as an acquire gives them. They differ from `"weights"` at stage
 *   3 with `compress`.
 * - `"grad/sum"` is the gradient in fp32, summed over the ranks and over the passes that have
 *   reduced, and not yet divided by anything. It also has shards. Until a step has reduced, it is
 *   the last step's sum, which `sw_engine_clip()` has divided and clipped if it was called.
 * - `"grad/local"` is what this rank has given in passes with `sync` 0 and has yet to reduce, in
 *   fp32.
 *
 * Whole tensors have these types even where the engine stores them in fewer bits.
 *
 * Calls that take a stream do their work after what is now on it, and come between backward passes.
 * Calls that change weights need every unit to be released.
 */
#ifndef SHARDWISE_STATE_H_
#define SHARDWISE_STATE_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * Adds a tensor of optimizer state to each parameter of the `SW_EXTERNAL` groups.
 *
 * The tensor is fp32, starts at zero, and is sharded and placed like Adam's moments. This call is
 * collective and blocking.
 *
 * @param engine The engine.
 * @param name The tensor's name, which must not contain a slash.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_add_state(sw_engine* engine, const char* name);

/** One rank's shard of a tensor: `count` consecutive elements, from element `first` on. */
typedef struct sw_shard {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The shard's address, in memory that belongs to the engine. */
  void* data;
  /** The index of the shard's first element in the flattened tensor. */
  size_t first;
  /** The number of elements, which may be 0. */
  size_t count;
  /** The type of the elements. A tensor whose type comes after `SW_U8` is given as its bytes. */
  sw_dtype dtype;
  /**
   * The engine's device, or the host if the tensor is offloaded. Use an offloaded shard only after
   * `sw_engine_wait()`.
   */
  sw_device device;
} sw_shard;

/** Initializes an `sw_shard` for `sw_engine_shard()` to fill in. */
#define SW_SHARD_INIT \
  { sizeof(sw_shard), NULL, 0, 0, SW_F32, SW_DEVICE_HOST }

/**
 * Gives this rank's shard of a tensor, in place in the engine's memory.
 *
 * The address never changes. Write to a shard only between `sw_engine_clip()` and the update, write
 * the same values on every replica, and never write to `"weights"`. `sw_engine_edit_grads()` allows
 * writes to `"grad/sum"`. This call is not collective.
 *
 * With `state_bits` 8 the moments have no such shard. A 16-bit parameter then has no shard of
 * `"master"` either, and its gradient is in bf16.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param tensor The tensor's name, such as `"master"`.
 * @param[out] shard Receives the shard's description.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_shard(sw_engine* engine, size_t param, const char* tensor,
                                 sw_shard* shard);

/**
 * Copies a whole tensor to this rank, without the other ranks taking part.
 *
 * This call is blocking but not collective: the other ranks may compute, wait in another call, or
 * have ended. It also works during a backward pass, except for `"grad/sum"` and `"grad/local"`.
 * While the ranks step their own shards after `sw_engine_clip()`, it may give a mix of old and new
 * values.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param tensor The tensor's name. It cannot be `"grad"`.
 * @param[out] values Host or device memory that receives the tensor.
 * @param bytes The size of `values`, which must be exactly that of the tensor.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_read(sw_engine* engine, size_t param, const char* tensor, void* values,
                                size_t bytes, sw_stream stream);

/**
 * Takes what the caller has written to the whole weights into the `"master"` shards.
 *
 * The engine normally does this by itself. It does not between `sw_engine_clip()` and the update,
 * once you may be writing to those shards. If you also write to the weights in that interval, make
 * this call on every rank before you step the shards. It waits for no other rank.
 *
 * @param engine The engine.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_reconcile(sw_engine* engine, sw_stream stream);

/**
 * Gathers a whole tensor on one rank.
 *
 * This call is collective and blocking. Only the root's `values` and `bytes` are used.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param tensor The tensor's name, such as `"weights"`.
 * @param[out] values Host or device memory that receives the tensor.
 * @param bytes The size of `values`, which must be exactly that of the tensor.
 * @param root The rank that receives the tensor.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_get_tensor(sw_engine* engine, size_t param, const char* tensor,
                                      void* values, size_t bytes, int root, sw_stream stream);

/**
 * Sets a whole tensor, on every rank, to one rank's values.
 *
 * This call is collective and blocking. Only the root's `values` and `bytes` are used.
 *
 * @param engine The engine.
 * @param param The parameter's index.
 * @param tensor The tensor's name, such as `"weights"`.
 * @param values The new values, in host or device memory.
 * @param bytes The size of `values`, which must be exactly that of the tensor.
 * @param root The rank that has the values.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_set_tensor(sw_engine* engine, size_t param, const char* tensor,
                                      const void* values, size_t bytes, int root, sw_stream stream);

/** In place of a unit's number, makes `sw_engine_gather_begin()` gather every unit. */
#define SW_ALL_UNITS SIZE_MAX

/**
 * Opens a scope in which `sw_engine_weights()` gives the whole weights of one unit or of all units.
 *
 * At stage 3 the whole weights take memory only until `sw_engine_gather_end()`. This call is
 * collective and blocking. No unit may be acquired when the scope opens or while it is open.
 *
 * @param engine The engine.
 * @param unit The unit's number, or `SW_ALL_UNITS`.
 * @param writable If set, the caller may write to the weights, and the end of the scope keeps rank
 *     0's values.
 * @param stream The stream whose later work uses the weights.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_gather_begin(sw_engine* engine, size_t unit, int writable,
                                        sw_stream stream);

/**
 * Closes the scope that `sw_engine_gather_begin()` opened.
 *
 * If the scope was writable, rank 0's values become the weights of every rank. The master weights
 * keep their precision wherever a value is unchanged. This call is collective and blocking.
 *
 * @param engine The engine.
 * @param stream The stream whose work has used the weights.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_gather_end(sw_engine* engine, sw_stream stream);

/**
 * Gives the size of this rank's local state, as `sw_engine_export()` writes it.
 *
 * The local state begins with lines of text that describe it. Each line ends with a NUL, and an
 * empty line follows the last. The rank's shards, buffers, step counts, group settings and loss
 * scaler come after that. This call is not collective.
 *
 * @param engine The engine.
 * @param[out] bytes Receives the size.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_local_bytes(sw_engine* engine, size_t* bytes);

/**
 * Copies this rank's local state to host memory, for a rollback or a hand-over in memory.
 *
 * The state is not a file format: only the same version of the library can import it. This call is
 * blocking but not collective, and comes between steps.
 *
 * @param engine The engine.
 * @param[out] state Host memory that receives the state.
 * @param bytes The size of `state`, which must be exactly what `sw_engine_local_bytes()` gives.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_export(sw_engine* engine, void* state, size_t bytes, sw_stream stream);

/**
 * Restores the local states from `sw_engine_export()`, and discards any gradients.
 *
 * The ranks must have exported their states at one moment, from an engine with the same shards. If
 * any rank's state does not fit, all ranks get an error and nothing changes. This call is
 * collective and blocking.
 *
 * @param engine The engine.
 * @param state This rank's state, in host memory.
 * @param bytes The size of `state`.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_import(sw_engine* engine, const void* state, size_t bytes,
                                  sw_stream stream);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_STATE_H_ */
