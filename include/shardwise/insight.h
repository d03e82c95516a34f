/* What an engine holds and does, and what one would, without making it. */
#ifndef SHARDWISE_INSIGHT_H_
#define SHARDWISE_INSIGHT_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The bytes that an engine holds on one rank. The first four are on its device, and add up to its
 *  peak, which is at the end of a backward pass. */
typedef struct sw_memory_report {
  size_t struct_size;
  /** Whole, or at stage 3 the shard. */
  size_t weights;
  /** The reduced shard, and at stages 0 and 1 the whole gradients. */
  size_t gradients;
  /** Master weights, moments and added state. */
  size_t optimizer;
  /** Units in flight, the transport's staging, and NCCL's connections. */
  size_t buffers;
  /** In pinned host memory. */
  size_t offloaded;
  /** At stage 3, how much of `gradients` and `buffers` the engine lends to the activations, from a
   * step's end until the backward pass needs it. See also `sw_engine_free_grads`. */
  size_t idle;
} sw_memory_report;

#define SW_MEMORY_REPORT_INIT \
  { sizeof(sw_memory_report), 0, 0, 0, 0, 0, 0 }

SW_API sw_status sw_engine_memory(const sw_engine* engine, sw_memory_report* report);

/** What a rank spends its time on. */
typedef enum sw_phase {
  SW_PHASE_FORWARD = 0,  /**< The caller's, from a unit's acquire to its release. */
  SW_PHASE_BACKWARD = 1, /**< Likewise. */
  SW_PHASE_GATHER = 2,   /**< Of weights, at stage 3. */
  SW_PHASE_REDUCE = 3,   /**< Of gradients. */
  SW_PHASE_NORM = 4,
  SW_PHASE_UPDATE = 5,  /**< With the publication of the new weights. */
  SW_PHASE_OFFLOAD = 6, /**< Copies between the device and the host. */
  SW_PHASE_32_BITS = 0x7FFFFFFF
} sw_phase;

/** Totals since the engine was created. */
typedef struct sw_phase_report {
  size_t struct_size;
  uint64_t count;
  /** Sent to other ranks; for `SW_PHASE_OFFLOAD`, copied. */
  uint64_t bytes;
  /** On the device's clock, with waits for other ranks. It counts only while profiling is on. */
  double seconds;
} sw_phase_report;

#define SW_PHASE_REPORT_INIT \
  { sizeof(sw_phase_report), 0, 0, 0.0 }

/** Turns timing and tracing on or off. Counts, bytes and NVTX ranges are always on. */
SW_API sw_status sw_engine_profile(sw_engine* engine, int on);

/** Waits as `sw_engine_wait` does, and reports on one phase. */
SW_API sw_status sw_engine_phase(sw_engine* engine, sw_phase phase, sw_phase_report* report);

/** Waits likewise, and writes this rank's latest 100,000 profiled spans to a file, as JSON for
 *  Perfetto or chrome://tracing. */
SW_API sw_status sw_engine_write_trace(sw_engine* engine, const char* path);

/** What `sw_engine_create` would lead to on `ranks` ranks of one machine, at most 2^20, for steps
 * of one pass that take the units one at a time and in order: the memory of a rank, and the bytes
 * that it sends in each step. It needs no communicator and no GPU, and ignores `data`. */
SW_API sw_status sw_plan(const sw_param* params, size_t count, size_t stride,
                         const sw_engine_options* options, sw_device device, int ranks,
                         sw_memory_report* memory, uint64_t* sent_bytes);

/** The same if each machine has `machine_ranks` consecutive ranks: the memory of a rank, and the
 *  bytes that each machine sends to the others. That number must divide `ranks`, and divide the
 * size of a shard group or be a multiple of it. On CUDA it takes NCCL's part for rings that leave
 * each machine once. */
SW_API sw_status sw_plan_machines(const sw_param* params, size_t count, size_t stride,
                                  const sw_engine_options* options, sw_device device, int ranks,
                                  int machine_ranks, sw_memory_report* memory,
                                  uint64_t* sent_bytes);

/** The bytes of one snapshot of such an engine, over all ranks, without blobs and headers. On one
 *  machine the launcher holds two snapshots. Across machines it holds from four to six. */
SW_API sw_status sw_plan_snapshot(const sw_param* params, size_t count, size_t stride,
                                  const sw_engine_options* options, int ranks, int machine_ranks,
                                  uint64_t* bytes);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_INSIGHT_H_ */
