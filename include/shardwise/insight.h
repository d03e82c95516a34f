/**
 * @file
 * Reports on an engine's memory and time, and plans that predict them without making an engine.
 *
 * No call in this header is collective.
 */
#ifndef SHARDWISE_INSIGHT_H_
#define SHARDWISE_INSIGHT_H_

#include "shardwise/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * The bytes that an engine holds on one rank.
 *
 * `weights`, `gradients`, `optimizer` and `buffers` are on the engine's device. They add up to its
 * peak, which it reaches at the end of a backward pass.
 */
typedef struct sw_memory_report {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The whole weights, or at stage 3 this rank's shard of them. */
  size_t weights;
  /** The shard of the reduced gradients, and at stages 0 and 1 the whole gradients. */
  size_t gradients;
  /** The master weights, the moments, and any state from `sw_engine_add_state()`. */
  size_t optimizer;
  /** The units in flight, the transport's staging memory, and NCCL's connections. */
  size_t buffers;
  /** What is offloaded to pinned host memory. */
  size_t offloaded;
  /**
   * At stage 3, how much of `gradients` and `buffers` the engine lends to the activations, from the
   * end of a step until the backward pass needs it. See also `sw_engine_free_grads()`.
   */
  size_t idle;
} sw_memory_report;

/** Initializes an `sw_memory_report` for a call to fill in. */
#define SW_MEMORY_REPORT_INIT \
  { sizeof(sw_memory_report), 0, 0, 0, 0, 0, 0 }

/**
 * Reports the memory that an engine holds on this rank.
 *
 * @param engine The engine.
 * @param[out] report Receives the report.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_memory(const sw_engine* engine, sw_memory_report* report);

/** A kind of work on which a rank spends its time. */
typedef enum sw_phase {
  /** The caller's forward computation, from a unit's acquire to its release. */
  SW_PHASE_FORWARD = 0,
  /** The caller's backward computation, from a unit's acquire to its release. */
  SW_PHASE_BACKWARD = 1,
  /** Gathering weights, at stage 3. */
  SW_PHASE_GATHER = 2,
  /** Reducing gradients. */
  SW_PHASE_REDUCE = 3,
  /** Computing the gradient's norm. */
  SW_PHASE_NORM = 4,
  /** Updating the weights, and passing the new weights to the other ranks. */
  SW_PHASE_UPDATE = 5,
  /** Copying between the device and the host. */
  SW_PHASE_OFFLOAD = 6,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_PHASE_32_BITS = 0x7FFFFFFF
} sw_phase;

/** The totals of one phase on this rank since the engine was created. */
typedef struct sw_phase_report {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** How many times the phase has run. */
  uint64_t count;
  /** The bytes sent to other ranks, or for `SW_PHASE_OFFLOAD` the bytes copied. */
  uint64_t bytes;
  /**
   * The time on the device's clock, including waits for other ranks. It counts only while profiling
   * is on.
   */
  double seconds;
} sw_phase_report;

/** Initializes an `sw_phase_report` for `sw_engine_phase()` to fill in. */
#define SW_PHASE_REPORT_INIT \
  { sizeof(sw_phase_report), 0, 0, 0.0 }

/**
 * Turns an engine's timing and tracing on or off.
 *
 * Counts, bytes and NVTX ranges are always on.
 *
 * @param engine The engine.
 * @param on Whether to profile from now on.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_profile(sw_engine* engine, int on);

/**
 * Reports the totals of one phase, after waiting as `sw_engine_wait()` does.
 *
 * @param engine The engine.
 * @param phase The phase.
 * @param[out] report Receives the totals.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_phase(sw_engine* engine, sw_phase phase, sw_phase_report* report);

/**
 * Writes this rank's latest 100,000 profiled spans to a file, after waiting as `sw_engine_wait()`
 * does.
 *
 * @param engine The engine.
 * @param path The file to write. It holds JSON for Perfetto or `chrome://tracing`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_engine_write_trace(sw_engine* engine, const char* path);

/**
 * Predicts a rank's memory and traffic for an engine whose ranks are on one machine.
 *
 * The plan assumes steps of one pass that take the units one at a time and in order. The call needs
 * no communicator and no GPU.
 *
 * @param params The parameters, as for `sw_engine_create()`. Their `data` is ignored.
 * @param count The number of parameters.
 * @param stride `sizeof(sw_param)`.
 * @param options The engine's options, or `NULL` for the defaults.
 * @param device The kind of device to plan for.
 * @param ranks The number of ranks, at most 2^20.
 * @param[out] memory Receives the memory of one rank.
 * @param[out] sent_bytes Receives the bytes that one rank sends in each step.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_plan(const sw_param* params, size_t count, size_t stride,
                         const sw_engine_options* options, sw_device device, int ranks,
                         sw_memory_report* memory, uint64_t* sent_bytes);

/**
 * Predicts a rank's memory and a machine's traffic for an engine on several machines.
 *
 * The plan makes the assumptions of `sw_plan()`. On CUDA it also assumes that NCCL's rings leave
 * each machine once. The call needs no communicator and no GPU.
 *
 * @param params The parameters, as for `sw_engine_create()`. Their `data` is ignored.
 * @param count The number of parameters.
 * @param stride `sizeof(sw_param)`.
 * @param options The engine's options, or `NULL` for the defaults.
 * @param device The kind of device to plan for.
 * @param ranks The number of ranks, at most 2^20.
 * @param machine_ranks The number of consecutive ranks on each machine. It must divide `ranks`, and
 *     either divide the size of a shard group or be a multiple of it.
 * @param[out] memory Receives the memory of one rank.
 * @param[out] sent_bytes Receives the bytes that one machine sends to the others in each step.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_plan_machines(const sw_param* params, size_t count, size_t stride,
                                  const sw_engine_options* options, sw_device device, int ranks,
                                  int machine_ranks, sw_memory_report* memory,
                                  uint64_t* sent_bytes);

/**
 * Predicts the size of one snapshot of an engine.
 *
 * On one machine the launcher holds two snapshots. Across machines it holds from four to six. The
 * call needs no communicator and no GPU.
 *
 * @param params The parameters, as for `sw_engine_create()`. Their `data` is ignored.
 * @param count The number of parameters.
 * @param stride `sizeof(sw_param)`.
 * @param options The engine's options, or `NULL` for the defaults.
 * @param ranks The number of ranks, at most 2^20.
 * @param machine_ranks The number of ranks on each machine, as for `sw_plan_machines()`.
 * @param[out] bytes Receives the size over all ranks, without blobs and headers.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_plan_snapshot(const sw_param* params, size_t count, size_t stride,
                                  const sw_engine_options* options, int ranks, int machine_ranks,
                                  uint64_t* bytes);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_INSIGHT_H_ */
