/* Training that outlives its ranks: snapshots in the launcher's memory, resuming from them or from
 * a folder, and stopping in good order. `shardwise run` and `sw_spawn` hold snapshots, and with
 * `max_restarts` they start the ranks again.
 *
 * An error of a call here is an error on every rank, unless the call is out of order. */
#ifndef SHARDWISE_SNAPSHOT_H_
#define SHARDWISE_SNAPSHOT_H_

#include "shardwise/checkpoint.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Copies this rank's part of a checkpoint to host memory that the launcher holds. It touches no
 *  disk, and the last snapshot stays until this one is whole. Across machines the parts then go to
 *  another machine in the background, as often as the link allows. Collective and blocking, between
 *  passes, after the work now on `stream`. A lack of memory is `SW_ERROR_MEMORY`.
 *
 *  `folder` is the one that the job resumes from, and each model needs its own. If the job ends
 *  without having finished, the launcher writes the latest snapshot to the checkpoint "snapshot" in
 *  it. With `NULL` a snapshot lasts only as long as the launcher.
 *
 *  `options` are a save's, but `keep_last` and `background` must be 0. `*is_held` is set to 0 if
 * the launcher holds no snapshots, and nothing is then kept. If `is_held` is `NULL`, that is logged
 *  once. */
SW_API sw_status sw_snapshot(sw_engine* engine, const char* folder, const sw_save_options* options,
                             int* is_held, sw_stream stream);

/** Loads the latest whole state among the snapshots for `folder`, the checkpoints in it, and the
 *  folder itself, on any number of ranks. It passes over what is damaged, and logs that. It is
 *  `SW_ERROR_FILE` if nothing else is left. Collective and blocking, with no unit acquired.
 *
 *  `*resumed` is `NULL` if there is nothing at all, as on a first start. Otherwise it is the state
 *  that was loaded, whose blobs the caller reads before the next snapshot, and which it destroys.
 */
SW_API sw_status sw_resume(sw_engine* engine, const char* folder, const sw_load_options* options,
                           sw_checkpoint** resumed, sw_stream stream);

/** Finds and checks the state that `sw_resume` would load, for a caller that must read some of it
 *  first. `*path` is `NULL` if there is nothing at all, and otherwise for `sw_checkpoint_open` and
 *  `sw_checkpoint_load`. That of a snapshot is no file's, and is valid until the next snapshot.
 *
 *  On rank 0, `*warnings` has a line for each state that was passed over. If `warnings` is `NULL`,
 *  they are logged. Collective and blocking. */
SW_API sw_status sw_resume_find(sw_comm* comm, const char* folder, sw_bytes** path,
                                sw_bytes** warnings);

/** Sets `*should_stop` to 1 on all ranks if any of them has got SIGTERM, SIGUSR1 or SIGUSR2, and
 *  else to 0. Collective and blocking, but it does not wait for a GPU.
 *
 *  From the first call on, those signals no longer end the process. A handler that the program has
 *  installed before that still runs. Once this has said 1 the launcher does not restart the ranks
 *  for a failure, and writes their latest snapshot to its folder when they have ended. */
SW_API sw_status sw_should_stop(sw_comm* comm, int* should_stop);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_SNAPSHOT_H_ */
