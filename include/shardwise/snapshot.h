/**
 * @file
 * Training that survives its ranks: snapshots in the launcher's memory, resuming, and orderly
 * stops.
 *
 * `shardwise run` and `sw_spawn()` hold snapshots, and with `max_restarts` they start the ranks
 * again. An error of a call in this header is an error on every rank, unless the call is out of
 * order.
 */
#ifndef SHARDWISE_SNAPSHOT_H_
#define SHARDWISE_SNAPSHOT_H_

#include "shardwise/checkpoint.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * Copies this rank's part of a checkpoint to host memory that the launcher holds.
 *
 * The call touches no disk, and the previous snapshot stays until this one is complete. In a job on
 * several machines, the parts then go to another machine in the background, as often as the link
 * allows.
 *
 * This call is collective and blocking, and comes between passes.
 *
 * @param engine The engine.
 * @param folder The folder from which the job resumes. Each model needs its own. If the job ends
 *     without having finished, the launcher writes the latest snapshot there, as the checkpoint
 *     `snapshot`. With `NULL`, the snapshot lasts only as long as the launcher.
 * @param options The options as for a save, or `NULL` for the defaults. `keep_last` and
 *     `background` must be 0.
 * @param[out] is_held Receives 1 if the launcher holds the snapshot. It receives 0 if the launcher
 *     holds no snapshots, in which case nothing is kept. If `is_held` is `NULL`, that case is
 *     logged once.
 * @param stream The state is read after the work that is now on this stream.
 * @return `SW_OK`, `SW_ERROR_MEMORY` if there is no memory for the snapshot, or another error.
 */
SW_API sw_status sw_snapshot(sw_engine* engine, const char* folder, const sw_save_options* options,
                             int* is_held, sw_stream stream);

/**
 * Loads the latest complete state of a job, from a snapshot or a checkpoint.
 *
 * The call considers the snapshots for `folder`, the checkpoints in it, and the folder itself. It
 * passes over states that are damaged, and logs them. The number of ranks may have changed.
 *
 * This call is collective and blocking. No unit may be acquired.
 *
 * @param engine The engine.
 * @param folder The folder from which the job resumes.
 * @param options The options as for a load, or `NULL` for the defaults.
 * @param[out] resumed Receives the state that was loaded, or `NULL` if there is no state at all, as
 *     on a first start. Read its blobs before the next snapshot, and free it with
 *     `sw_checkpoint_destroy()`.
 * @param stream The stream that orders the work.
 * @return `SW_OK`, `SW_ERROR_FILE` if there are only damaged states, or another error.
 */
SW_API sw_status sw_resume(sw_engine* engine, const char* folder, const sw_load_options* options,
                           sw_checkpoint** resumed, sw_stream stream);

/**
 * Finds and checks the state that `sw_resume()` would load, without loading it.
 *
 * This is for a caller that must read some of the state first. This call is collective and
 * blocking.
 *
 * @param comm The communicator.
 * @param folder The folder from which the job resumes.
 * @param[out] path Receives a path for `sw_checkpoint_open()` and `sw_checkpoint_load()`, or `NULL`
 *     if there is no state at all. The caller destroys it. A snapshot's path names no file, and is
 *     valid until the next snapshot.
 * @param[out] warnings On rank 0, receives a line for each state that was passed over. The caller
 *     destroys it on every rank. If `warnings` is `NULL`, the lines are logged.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_resume_find(sw_comm* comm, const char* folder, sw_bytes** path,
                                sw_bytes** warnings);

/**
 * Tells all ranks whether any of them has received SIGTERM, SIGUSR1 or SIGUSR2.
 *
 * From the first call on, those signals no longer end the process. A handler that the program
 * installed before that call still runs.
 *
 * Once the answer has been 1, the launcher does not restart the ranks after a failure. It writes
 * their latest snapshot to its folder when they have ended.
 *
 * This call is collective and blocking, but it does not wait for a GPU.
 *
 * @param comm The communicator.
 * @param[out] should_stop Receives 1 if any rank has received one of the signals, and otherwise 0.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_should_stop(sw_comm* comm, int* should_stop);

/**
 * Tells the launcher that this rank has not stalled.
 *
 * Every call that returns an `sw_status` does so too. Call this one now and then during long work
 * that makes no such call. It makes no system call, and is not collective.
 */
SW_API void sw_heartbeat(void);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SNAPSHOT_H_ */
