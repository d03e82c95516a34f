/* An engine's weights and optimizer state: a shard of a tensor, a whole tensor, or all that one
 * rank holds. A parameter's tensors have these names:
 *
 *     "weights"   in the parameter's type
 *     "master"    fp32; setting it or "weights" sets both
 *     "moment1"   fp32; Adam's first moment, or SGD's momentum
 *     "moment2"   fp32; Adam's second moment
 *     "grad"      fp32; between `sw_engine_clip` and the update
 *     "step"      one int64, how many steps it has taken; it has no shards
 *
 * and those from `sw_engine_add_state`. A frozen parameter or a buffer has only "weights", and
 * with `SW_FROZEN_WITH_MASTER` "master" too. Three more are for `sw_engine_read`:
 *
 *     "weights/pass"  "weights" as an acquire gives them, which at stage 3 `compress` changes
 *     "grad/sum"      fp32; the sum over the ranks and the passes that have reduced, not yet
 *                     divided by anything; it also has shards. Until a step has any, it is the last
 *                     step's, which `sw_engine_clip` has divided and clipped if it was called
 *     "grad/local"    fp32; what this rank has given in passes with `sync` 0, and has yet to reduce
 *
 * Whole tensors have these types also where the engine stores them in fewer bits.
 *
 * Calls that take a stream do their work after what is now on it, and come between backward passes.
 * Those that change weights need every unit released. */
#ifndef SHARDWISE_STATE_H_
#define SHARDWISE_STATE_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Gives each parameter of the `SW_EXTERNAL` groups one more fp32 tensor, zero at first, that is
 *  sharded and placed like Adam's moments. Its name has no slash. Collective and blocking. */
SW_API sw_status sw_engine_add_state(sw_engine* engine, const char* name);

/** Elements `first` to `first + count` of a tensor. `count` may be 0. A type after `SW_U8` is given
 *  as its bytes. */
typedef struct sw_shard {
  size_t struct_size;
  void* data;
  size_t first;
  size_t count;
  sw_dtype dtype;
  /** The engine's device, or the host if it is offloaded; there, use it after `sw_engine_wait`. */
  sw_device device;
} sw_shard;

#define SW_SHARD_INIT \
  { sizeof(sw_shard), NULL, 0, 0, SW_F32, SW_DEVICE_HOST }

/** This rank's shard of a tensor, in the engine's memory. The address never changes. Write to it
 *  only between `sw_engine_clip` and the update, alike on every replica, and never to "weights".
 *  `sw_engine_edit_grads` allows writes to "grad/sum".
 *
 *  With `state_bits` 8 the moments have no such shard, and a 16-bit parameter has none of "master"
 *  and has its gradient in bf16. */
SW_API sw_status sw_engine_shard(sw_engine* engine, size_t param, const char* tensor,
                                 sw_shard* shard);

/** Copies a whole tensor to `values`, which are exactly its `bytes` of host or device memory.
 *  Blocking, but not collective: the other ranks may compute, wait in another call or have ended.
 *
 *  It also works during a backward pass, except for the two gradients. While the ranks step their
 *  own shards, after `sw_engine_clip`, it may give old and new values. It does not read "grad". */
SW_API sw_status sw_engine_read(sw_engine* engine, size_t param, const char* tensor, void* values,
                                size_t bytes, sw_stream stream);

/** Takes what was written to the whole weights into the "master" shards. The engine does that by
 *  itself, except between `sw_engine_clip` and the update once you may be writing to those shards.
 *  If you write to the weights there too, call this on every rank before you step the shards.
 *  It waits for no other rank. */
SW_API sw_status sw_engine_reconcile(sw_engine* engine, sw_stream stream);

/** Copies a whole tensor to the root's `values`, which are exactly its `bytes` of host or device
 *  memory. The other ranks' `values` and `bytes` are ignored. Collective and blocking. */
SW_API sw_status sw_engine_get_tensor(sw_engine* engine, size_t param, const char* tensor,
                                      void* values, size_t bytes, int root, sw_stream stream);

/** Sets a whole tensor, on every rank, to the root's `values`, which are as for
 *  `sw_engine_get_tensor`. Collective and blocking. */
SW_API sw_status sw_engine_set_tensor(sw_engine* engine, size_t param, const char* tensor,
                                      const void* values, size_t bytes, int root, sw_stream stream);

#define SW_ALL_UNITS SIZE_MAX

/** Opens a scope in which `sw_engine_weights` gives the whole weights of a unit, or of
 *  `SW_ALL_UNITS`, for work on `stream`. At stage 3 they take memory only for that time.
 *
 *  Collective and blocking. No unit may be acquired before or during the scope. */
SW_API sw_status sw_engine_gather_begin(sw_engine* engine, size_t unit, int writable,
                                        sw_stream stream);

/** Closes the scope. If it was writable, rank 0's values become the weights of every rank, and the
 *  master weights keep their precision wherever a value is unchanged. Collective and blocking. */
SW_API sw_status sw_engine_gather_end(sw_engine* engine, sw_stream stream);

/** The size of this rank's local state: its shards, buffers, step counts, group settings and loss
 *  scaler, after lines of text that describe them, each ended by a NUL, and then an empty one. */
SW_API sw_status sw_engine_local_bytes(sw_engine* engine, size_t* bytes);

/** Copies the local state to exactly that many bytes of host memory. Blocking, between steps.
 *
 *  It is for a rollback or a hand-over in memory. It is not a file format: only the same version of
 *  the library imports it. */
SW_API sw_status sw_engine_export(sw_engine* engine, void* state, size_t bytes, sw_stream stream);

/** Forgets any gradients, and restores what the ranks exported at one moment, from an engine with
 *  the same shards. If any rank's state does not fit, all get an error and nothing changes.
 *  Collective and blocking. */
SW_API sw_status sw_engine_import(sw_engine* engine, const void* state, size_t bytes,
                                  sw_stream stream);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_STATE_H_ */
