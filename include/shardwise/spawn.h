/* Starting the ranks of a job from a program. */
#ifndef SHARDWISE_SPAWN_H_
#define SHARDWISE_SPAWN_H_

#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Runs in a worker, where `sw_comm_create` with the default options joins the job. Returns 0 with
 *  its result in `result`, or else an exit status with a message there. The worker then ends
 *  without running `atexit` functions. */
typedef int (*sw_spawn_function)(void* context, int local_rank, sw_bytes* result);

typedef struct sw_spawn_options {
  size_t struct_size;
  /** How many machines call `sw_spawn` for this job, and which of them this is. Ranks are numbered
   *  machine by machine, and machines may have different numbers of them. */
  int32_t machines;
  int32_t machine;
  /** "host:port" of machine 0. One machine needs none. */
  const char* master;
  /** Seconds to wait for the other machines to start. 0: `SHARDWISE_TIMEOUT`, or 600. */
  double timeout;
  /** Seconds between asking the workers to stop and killing them. */
  double grace;
  /** How often to start the workers again, after one has failed or a machine is lost. */
  int32_t max_restarts;
  /** With restarts, the job goes on without lost machines as long as it has this many, and takes
   *  them in again when they return. 0: it waits for all, up to `timeout`. */
  int32_t min_machines;
} sw_spawn_options;

#define SW_SPAWN_OPTIONS_INIT \
  { sizeof(sw_spawn_options), 1, 0, NULL, 0.0, 30.0, 0, 0 }

/** Forks `workers` processes that each run `function`, and waits for them. None leaves until all
 *  have returned, on every machine, and rank 0 leaves last. `*result` gets local rank 0's result.
 *
 *  The first worker to fail stops the rest, with all that they have started. If no restart is left,
 *  their latest snapshot is written to its folder. The call then returns `SW_ERROR_WORKER`,
 * `*result` has that worker's whole message if it ran on this machine, and
 *  `*exit_status` its status, or 128 plus its signal. Either pointer may be `NULL`. The caller
 *  destroys `*result`, which is `NULL` after any other error.
 *
 *  SIGINT, SIGTERM and SIGHUP are passed on, and raised again here once the workers have ended.
 *  SIGUSR1 and SIGUSR2 are only passed on, and to the caller's own handlers.
 *
 *  Workers have the caller's memory but not its threads, so they must not need a lock that another
 *  thread may hold at the time, such as an interpreter's. Once CUDA has been initialized in the
 *  caller this fails with `SW_ERROR_ORDER`. */
SW_API sw_status sw_spawn(sw_spawn_function function, void* context, int workers,
                          const sw_spawn_options* options, sw_bytes** result, int* exit_status);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SPAWN_H_ */
