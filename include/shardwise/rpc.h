/**
 * @file
 * Remote calls between the ranks of a job, for programs whose ranks do not all run the same code.
 *
 * Each rank becomes a worker with a name. Any thread may use an `sw_rpc`, including its handlers.
 * No error is fatal to it: a timeout concerns one call, and a lost worker affects only what
 * involves that worker.
 *
 * A `timeout` is in seconds. 0 selects `sw_rpc_options::timeout`, and `INFINITY` sets no limit.
 * Only `sw_rpc_create()`, `sw_rpc_shutdown()` and `sw_rpc_barrier()` are collective.
 */
#ifndef SHARDWISE_RPC_H_
#define SHARDWISE_RPC_H_

#include "shardwise/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

/** This rank's worker, which serves functions and calls those of other workers. */
typedef struct sw_rpc sw_rpc;

/** A call that `sw_rpc_start()` has started. */
typedef struct sw_rpc_future sw_rpc_future;

/** An incoming call. It belongs to the library, and is valid while its handler runs. */
typedef struct sw_rpc_request {
  /** The size of this struct in the library. */
  size_t struct_size;
  /** This worker's handle, for nested calls. */
  sw_rpc* rpc;
  /** The name of the worker that made the call. */
  const char* caller;
  /** The data that the caller sent. It is not aligned. */
  const void* data;
  /** The size of `data`. */
  size_t bytes;
} sw_rpc_request;

/**
 * A function that serves remote calls.
 *
 * Handlers run on threads of the library, several at once. They may run from before
 * `sw_rpc_create()` returns until `sw_rpc_destroy()` returns.
 *
 * @param context The `context` of the handler's `sw_rpc_function`.
 * @param request The incoming call.
 * @param reply The handler appends its reply to this, or a message if it fails. It belongs to the
 *     library.
 * @return 0 for success. Anything else gives the caller `SW_ERROR_WORKER`.
 */
typedef int (*sw_rpc_handler)(void* context, const sw_rpc_request* request, sw_bytes* reply);

/** A function that a worker offers to the others. */
typedef struct sw_rpc_function {
  /** The name by which it is called, of at most 255 bytes. */
  const char* name;
  /** The handler that serves the calls. */
  sw_rpc_handler handler;
  /** The first argument of `handler`. */
  void* context;
} sw_rpc_function;

/** The options of `sw_rpc_create()`. */
typedef struct sw_rpc_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /**
   * This worker's name, which has at most 255 bytes and which no other worker has. Default: `NULL`,
   * which gives `"worker"` followed by the rank.
   */
  const char* name;
  /**
   * How many handlers run at once. A handler that waits in a call of this header does not count.
   * Default: 8, which 0 also selects.
   */
  int64_t threads;
  /**
   * The timeout in seconds of calls, barriers and shutdowns whose own `timeout` is 0. Default: 60,
   * which 0 also selects.
   */
  double timeout;
  /**
   * The TCP port on which this worker listens. With -1 the system chooses a socket. Default: 0,
   * which is like -1 except that rank 0 takes `RPC_MASTER_PORT` if that is set.
   */
  int64_t port;
} sw_rpc_options;

/** Initializes an `sw_rpc_options` with the defaults. */
#define SW_RPC_OPTIONS_INIT \
  { sizeof(sw_rpc_options), NULL, 8, 60.0, 0 }

/**
 * Makes a worker of each rank of a communicator.
 *
 * This call is collective and blocking. Each rank has its own functions and options.
 *
 * @param comm The ranks. The worker may outlive `comm`, and works while `comm` is busy.
 * @param functions The functions that this worker serves.
 * @param count The number of functions, which may be 0.
 * @param stride `sizeof(sw_rpc_function)`.
 * @param options The options, or `NULL` for the defaults.
 * @param[out] rpc Receives the worker, which the caller frees with `sw_rpc_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_rpc_create(sw_comm* comm, const sw_rpc_function* functions, size_t count,
                               size_t stride, const sw_rpc_options* options, sw_rpc** rpc);

/**
 * Serves calls until every worker has called this function and no call is in flight anywhere.
 *
 * Later calls fail. This call is collective and blocking, and a handler must not make it. A worker
 * that only serves makes it at once and without a limit, since it cannot know how long the others
 * will work:
 *
 * @code{.c}
 * sw_rpc_create(comm, functions, count, sizeof *functions, NULL, &rpc);
 * sw_rpc_shutdown(rpc, INFINITY);  // Serves until the other workers are done.
 * sw_rpc_destroy(rpc);
 * @endcode
 *
 * @param rpc This worker.
 * @param timeout The longest time to wait, in seconds. `INFINITY` waits for as long as the other
 *     workers take. 0 does not mean that: it selects `sw_rpc_options::timeout`, which is 60 s by
 *     default, and suits only workers that finish together.
 * @return `SW_OK` or an error. After `SW_ERROR_TIMEOUT` the call can be made again. If a worker is
 *     lost, the shutdown goes on without it, and returns `SW_ERROR_PEER` at the end.
 */
SW_API sw_status sw_rpc_shutdown(sw_rpc* rpc, double timeout);

/**
 * Frees a worker, after waiting for its handlers that are running.
 *
 * Without `sw_rpc_shutdown()` before it, calls to and from this worker fail with `SW_ERROR_PEER`.
 * This call is not collective. It does nothing in one of the worker's own handlers.
 *
 * @param rpc This worker, or `NULL`.
 */
SW_API void sw_rpc_destroy(sw_rpc* rpc);

/**
 * Returns the name of a rank's worker.
 *
 * @param rpc This worker.
 * @param rank A rank of the communicator from which the workers were made.
 * @return The name, which lives as long as `rpc`, or `NULL` if there is no such rank.
 */
SW_API const char* sw_rpc_worker_name(const sw_rpc* rpc, int rank);

/**
 * Calls a function of a worker, and waits for its reply.
 *
 * A timeout does not stop the handler, but its reply is dropped.
 *
 * @param rpc This worker.
 * @param worker The name of the worker to call, which may be this one.
 * @param function The name of the function.
 * @param data The data for the handler, which gets a copy.
 * @param bytes The size of `data`. The data and the reply have at most 2^30 bytes each.
 * @param timeout The longest time for the call, in seconds. 0 selects `sw_rpc_options::timeout`,
 *     and `INFINITY` sets no limit.
 * @param[out] reply Receives the reply, or with `SW_ERROR_WORKER` the handler's whole message. The
 *     caller destroys it. After any other error it receives `NULL`. This argument may be `NULL`.
 * @return `SW_OK`, `SW_ERROR_WORKER` if the handler failed, or another error.
 */
SW_API sw_status sw_rpc_call(sw_rpc* rpc, const char* worker, const char* function,
                             const void* data, size_t bytes, double timeout, sw_bytes** reply);

/**
 * Starts a call to a function of a worker, and returns at once.
 *
 * @param rpc This worker.
 * @param worker The name of the worker to call, which may be this one.
 * @param function The name of the function.
 * @param data The data for the handler, which gets a copy.
 * @param bytes The size of `data`. The data and the reply have at most 2^30 bytes each.
 * @param timeout The longest time for the call, in seconds. 0 selects `sw_rpc_options::timeout`,
 *     and `INFINITY` sets no limit.
 * @param[out] future Receives the handle for `sw_rpc_wait()`. The caller frees it with
 *     `sw_rpc_future_destroy()`, and it may outlive `rpc`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_rpc_start(sw_rpc* rpc, const char* worker, const char* function,
                              const void* data, size_t bytes, double timeout,
                              sw_rpc_future** future);

/**
 * Waits for a call from `sw_rpc_start()`.
 *
 * @param future The call.
 * @param seconds The longest time to wait. 0 polls, and `INFINITY` waits until the call ends.
 * @param[out] reply Receives the reply or the handler's message, as in `sw_rpc_call()`. The caller
 *     destroys it. This argument may be `NULL`.
 * @return `SW_PENDING` if the call has not ended. Otherwise it returns, once, what `sw_rpc_call()`
 *     would have returned.
 */
SW_API sw_status sw_rpc_wait(sw_rpc_future* future, double seconds, sw_bytes** reply);

/**
 * Frees a future, without waiting for its call or cancelling it.
 *
 * @param future The future, or `NULL`.
 */
SW_API void sw_rpc_future_destroy(sw_rpc_future* future);

/**
 * Waits until each of a set of workers has reached a barrier with the same workers and name.
 *
 * This call is collective among those workers, and blocking. After a timeout this worker still
 * counts as having arrived. Its next barrier with these workers must then have the same name, and
 * goes on waiting.
 *
 * @param rpc This worker.
 * @param name The name of the barrier. `NULL` counts as empty.
 * @param workers The names of the workers, including this one, or `NULL` for all workers.
 * @param count The number of names in `workers`.
 * @param timeout The longest time to wait, in seconds. 0 selects `sw_rpc_options::timeout`, and
 *     `INFINITY` sets no limit.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_rpc_barrier(sw_rpc* rpc, const char* name, const char* const* workers,
                                size_t count, double timeout);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_RPC_H_ */
