/**
 * @file
 * Starting the ranks of a job from a program.
 */
#ifndef SHARDWISE_SPAWN_H_
#define SHARDWISE_SPAWN_H_

#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * The function that each worker of `sw_spawn()` runs.
 *
 * In a worker, `sw_comm_create()` with the default options joins the job. After the function has
 * returned, the worker ends without running `atexit` functions.
 *
 * @param context The `context` that was given to `sw_spawn()`.
 * @param local_rank The worker's number on this machine, counted from 0.
 * @param result The function appends its result to this, or a message if it fails. It belongs to
 *     the library.
 * @return 0 for success, or else the worker's exit status.
 */
typedef int (*sw_spawn_function)(void* context, int local_rank, sw_bytes* result);

/** The options of `sw_spawn()`. */
typedef struct sw_spawn_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** How many machines call `sw_spawn()` for this job. Default: 1. */
  int32_t machines;
  /**
   * Which of the machines this is, counted from 0. Ranks are numbered machine by machine, and
   * machines may have different numbers of them. Default: 0.
   */
  int32_t machine;
  /** The `host:port` of machine 0, which a job on one machine does not need. Default: `NULL`. */
  const char* master;
  /**
   * The seconds to wait for the other machines to start. Default: 0, which takes
   * `SHARDWISE_TIMEOUT`, or 600 if that is not set.
   */
  double timeout;
  /** The seconds between asking the workers to stop and killing them. Default: 30. */
  double grace;
  /**
   * How many times to start the workers again, after one has failed or a machine is lost.
   * Default: 0.
   */
  int32_t max_restarts;
  /**
   * The least number of machines with which a job restarts. The job goes on without lost machines
   * as long as it has this many, and takes them in again when they return. It needs `max_restarts`.
   * Default: 0, which waits for all machines, up to `timeout`.
   */
  int32_t min_machines;
} sw_spawn_options;

/** Initializes an `sw_spawn_options` with the defaults. */
#define SW_SPAWN_OPTIONS_INIT \
  { sizeof(sw_spawn_options), 1, 0, NULL, 0.0, 30.0, 0, 0 }

/**
 * Forks worker processes that each run a function as one rank of a job, and waits for them.
 *
 * One process on each machine of the job makes this call. No worker exits until the function has
 * returned in all of them, on every machine, and rank 0 exits last.
 *
 * The first worker to fail stops the others, together with all that they have started. If no
 * restart is left, their latest snapshot is written to its folder, and the call fails.
 *
 * SIGINT, SIGTERM and SIGHUP are passed on to the workers, and raised again in the caller once the
 * workers have ended. SIGUSR1 and SIGUSR2 are only passed on, to the workers and to the caller's
 * own handlers.
 *
 * Workers have the caller's memory but not its threads. They must therefore not need a lock that
 * another thread may hold at the time of the fork, such as an interpreter's lock.
 *
 * @param function The function that each worker runs.
 * @param context The first argument of `function`.
 * @param workers The number of workers on this machine.
 * @param options The options, or `NULL` for the defaults.
 * @param[out] result Receives the result of local rank 0. With `SW_ERROR_WORKER` it receives the
 *     failed worker's whole message, if that worker ran on this machine. The caller destroys it.
 *     After any other error it receives `NULL`. This argument may be `NULL`.
 * @param[out] exit_status With `SW_ERROR_WORKER`, receives the failed worker's exit status, or 128
 *     plus the number of its signal. This argument may be `NULL`.
 * @return `SW_OK`, `SW_ERROR_WORKER` if a worker failed, `SW_ERROR_ORDER` if CUDA has already been
 *     initialized in the caller, or another error.
 */
SW_API sw_status sw_spawn(sw_spawn_function function, void* context, int workers,
                          const sw_spawn_options* options, sw_bytes** result, int* exit_status);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SPAWN_H_ */
