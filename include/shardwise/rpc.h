/* Calls between the ranks of a job, for programs whose ranks do not all run the same code.
 *
 * Any thread may use an `sw_rpc`, handlers too. No error is fatal to it: a timeout concerns one
 * call, and a lost worker only what involves that worker. A `timeout` is in seconds; 0 is that of
 * the options, and `INFINITY` has no limit. */
#ifndef SHARDWISE_RPC_H_
#define SHARDWISE_RPC_H_

#include "shardwise/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_rpc sw_rpc;
typedef struct sw_rpc_future sw_rpc_future;

/** Valid while its handler runs. */
typedef struct sw_rpc_request {
  /** As the library was compiled. */
  size_t struct_size;
  /** This worker's handle, for nested calls. */
  sw_rpc* rpc;
  const char* caller;
  /** Not aligned. */
  const void* data;
  size_t bytes;
} sw_rpc_request;

/** Runs on threads of the library, several at once, from before `sw_rpc_create` returns until
 *  `sw_rpc_destroy` does. Returns 0 with its reply in `reply`, or anything else with a message
 *  there. */
typedef int (*sw_rpc_handler)(void* context, const sw_rpc_request* request, sw_bytes* reply);

typedef struct sw_rpc_function {
  const char* name;
  sw_rpc_handler handler;
  void* context;
} sw_rpc_function;

typedef struct sw_rpc_options {
  size_t struct_size;
  /** This worker's name, which no other has. `NULL`: "worker" and its rank. */
  const char* name;
  /** How many handlers run at once; 0 is 8. One that waits in a call of this header does not
   *  count. */
  int64_t threads;
  /** Of calls that name none; 0 is 60 s. */
  double timeout;
  /** The TCP port where this worker listens. -1: the system chooses a socket. 0: the same, except
   *  that rank 0 takes `RPC_MASTER_PORT` if that is set. */
  int64_t port;
} sw_rpc_options;

#define SW_RPC_OPTIONS_INIT \
  { sizeof(sw_rpc_options), NULL, 8, 60.0, 0 }

/** Makes a worker of each rank of `comm`, which serves `functions`. Collective and blocking; each
 *  rank has its own functions and options. The result may outlive `comm`, and works while `comm`
 *  is busy. Names have at most 255 bytes. */
SW_API sw_status sw_rpc_create(sw_comm* comm, const sw_rpc_function* functions, size_t count,
                               size_t stride, const sw_rpc_options* options, sw_rpc** rpc);

/** Serves until every worker has called this and no call is in flight anywhere. Later calls fail.
 *  It goes on without a worker that is lost, and returns `SW_ERROR_PEER` at the end. After a
 *  timeout it can be called again. Not for handlers. */
SW_API sw_status sw_rpc_shutdown(sw_rpc* rpc, double timeout);

/** Waits for the handlers that are running, and frees the worker. Without a shutdown before it,
 *  calls to it and from it fail with `SW_ERROR_PEER`. Not collective. In one of its own
 *  handlers it does nothing. */
SW_API void sw_rpc_destroy(sw_rpc* rpc);

/** The name of a rank's worker, which lives as long as `rpc`; `NULL` if there is none. */
SW_API const char* sw_rpc_worker_name(const sw_rpc* rpc, int rank);

/** Runs a function of `worker`, which may be this one, on a copy of `data`, and waits. Data and
 *  reply have at most 2^30 bytes each.
 *
 *  `*reply` gets the reply, or with `SW_ERROR_WORKER` the handler's whole message, and the caller
 *  destroys it; otherwise it gets `NULL`. `reply` may be `NULL`. A timeout does not stop the
 *  handler, but its reply is dropped. */
SW_API sw_status sw_rpc_call(sw_rpc* rpc, const char* worker, const char* function,
                             const void* data, size_t bytes, double timeout, sw_bytes** reply);

/** Starts the same call, and returns at once. The future may outlive `rpc`. */
SW_API sw_status sw_rpc_start(sw_rpc* rpc, const char* worker, const char* function,
                              const void* data, size_t bytes, double timeout,
                              sw_rpc_future** future);

/** Waits up to `seconds` (0 polls) and returns `SW_PENDING`, or else, once, what `sw_rpc_call`
 *  would have. */
SW_API sw_status sw_rpc_wait(sw_rpc_future* future, double seconds, sw_bytes** reply);

/** Does not wait for the call, and does not cancel it. */
SW_API void sw_rpc_future_destroy(sw_rpc_future* future);

/** Waits until each of `workers`, which include this one, has called it with the same workers and
 *  `name`. `NULL` workers are all of them. After a timeout this worker still counts as having come,
 *  and its next barrier with these workers, which must have the same name, goes on waiting. */
SW_API sw_status sw_rpc_barrier(sw_rpc* rpc, const char* name, const char* const* workers,
                                size_t count, double timeout);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_RPC_H_ */
