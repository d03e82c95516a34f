/* Communicators and collectives.
 *
 * A call marked collective is made by every rank, in the same order and with the same count, type,
 * operation and root. A communicator runs its calls in the order they were made, whatever their
 * streams. `send` and `recv` either do not overlap or are in place as each call defines it. */
#ifndef SHARDWISE_COMM_H_
#define SHARDWISE_COMM_H_

#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sw_comm sw_comm;
typedef struct sw_request sw_request;

/** 8- and 16-bit floats are combined in fp32 and rounded once. A result past the range of
 *  `SW_F8_E4M3`, which has no infinity, is its largest value. Minimum and maximum keep a NaN.
 * Integer sums and products wrap; an integer average is exact, then rounded toward zero. For
 * `SW_BOOL` a sum is an or, a product is an and, and there is no average. */
typedef enum sw_op {
  SW_OP_SUM = 0,
  SW_OP_AVG = 1,
  SW_OP_PROD = 2,
  SW_OP_MIN = 3,
  SW_OP_MAX = 4,
  /* Bitwise, for integers and `SW_BOOL`. */
  SW_OP_AND = 5,
  SW_OP_OR = 6,
  SW_OP_XOR = 7,
  SW_OP_32_BITS = 0x7FFFFFFF
} sw_op;

/** A framework's key-value store, through which the ranks find each other. It is called only within
 *  `sw_comm_create`, on that thread. Communicators that form at the same time need different `job`
 *  names; otherwise a store can be used again. */
typedef struct sw_store {
  size_t struct_size;
  void* context;
  /** Replaces the key's value, if it has one. */
  sw_status (*set)(void* context, const char* key, const void* value, size_t bytes);
  /** Copies the value, which has just `bytes`. Returns `SW_PENDING`, without waiting, if the key
   *  is not set. */
  sw_status (*get)(void* context, const char* key, void* value, size_t bytes);
} sw_store;

#define SW_STORE_INIT \
  { sizeof(sw_store), NULL, NULL, NULL }

/** A framework's own communication, as that of `MPI_Isend`, `MPI_Irecv` and `MPI_Test`. The ranks
 *  find each other through it, and every collective on the host crosses between machines on it.
 *
 *  A message has at most 4 MiB of host memory and is never empty. Those with the same two ranks
 *  and tag match in order, and have the same size. No callback may wait for another rank. They are
 *  called one at a time, from any thread, until the communicator and all that were made from it,
 *  engines too, are destroyed. After a failure, or a destroy with tagged messages open, a message
 * may never be tested again; its memory then stays valid for good. If it is `sw_comm_create` that
 * fails, another attempt needs a transport on which no such message is left. */
typedef struct sw_transport {
  size_t struct_size;
  void* context;
  sw_status (*send)(void* context, const void* data, size_t bytes, int to, int tag, void** request);
  sw_status (*receive)(void* context, void* data, size_t bytes, int from, int tag, void** request);
  /** `SW_PENDING`, or `SW_OK`, which ends the request. Any of the three may return
   *  `SW_ERROR_PEER` if the other rank is gone. */
  sw_status (*test)(void* context, void* request);
  /** Non-zero: it is also used in place of shared memory, between the ranks of one machine. */
  int32_t within_machines;
  int32_t reserved; /**< 0. */
} sw_transport;

#define SW_TRANSPORT_INIT \
  { sizeof(sw_transport), NULL, NULL, NULL, NULL, 0, 0 }

typedef struct sw_comm_options {
  size_t struct_size;
  sw_device device;
  /** The GPU. -1: the local rank's, or the only visible one. */
  int32_t device_index;
  /** Both -1: those of `mpi_comm`, or the launcher's, or a single rank if there is no launcher. */
  int32_t rank;
  int32_t size;
  /** A name that the ranks share and no other running job has. `NULL`: the launcher's. With
   *  `rank` and `size` it is all that ranks on one machine need. */
  const char* job;
  /** Seconds that any wait for other ranks may last. 0: `SHARDWISE_TIMEOUT`, or 600. */
  double timeout;

  /* How ranks on any machines find each other, if not as their launcher says. One at most. */
  /** "host:port", where rank 0 listens until all have come. */
  const char* master;
  /** Points to `MPI_Comm_c2f` of the ranks' communicator, which is duplicated. Initializing and
   *  finalizing MPI stay with the caller. Across machines MPI must allow threads; at the level
   *  `MPI_THREAD_SERIALIZED` the caller must not call it while Shardwise has work under way. */
  const int* mpi_comm;
  const sw_store* store;
  const sw_transport* transport;

  /** Set it, on every rank, for a communicator that only creates engines and carries small values.
   *  Over NCCL it then takes a sixteenth of the GPU memory, large calls are slow, and the first
   *  send, receive, gather, scatter or all-to-all between two ranks blocks until both have called.
   * On a GPU it has no `sw_isend` or `sw_irecv`. Its splits are lightweight too. Engines are as
   * fast either way. */
  int32_t lightweight;
  int32_t reserved; /**< 0. */
} sw_comm_options;

#define SW_COMM_OPTIONS_INIT \
  { sizeof(sw_comm_options), SW_DEVICE_HOST, -1, -1, -1, NULL, 0.0, NULL, NULL, NULL, NULL, 0, 0 }

/** This process's rank and the number of ranks, as its launcher says, without joining them. */
SW_API sw_status sw_job_place(int* rank, int* size);

/** Joins the other ranks of the job. Collective and blocking. */
SW_API sw_status sw_comm_create(const sw_comm_options* options, sw_comm** comm);

/** Waits for this rank's queued calls and tagged messages, unless the communicator has failed, and
 * frees it with its `sw_comm_alloc` memory. An `sw_irecv` that no send has matched is cancelled.
 * Not collective: a rank that still waits for this one gets an error. Over p2p it gives the others
 * a second to unmap that memory. */
SW_API void sw_comm_destroy(sw_comm* comm);

/** Fails the communicator on all ranks with `SW_ERROR_PEER`, unless it has failed already. Calls
 *  that wait for other ranks end, and so do those that are queued. Other communicators go on, its
 *  splits and engines too. Not collective. Any thread may call it, also while another is in a call
 *  on the communicator, which must still be destroyed afterwards. */
SW_API sw_status sw_comm_abort(sw_comm* comm);

/** Both give -1 for `NULL`. */
SW_API int sw_comm_rank(const sw_comm* comm);
SW_API int sw_comm_size(const sw_comm* comm);

/** The index of the communicator's GPU, for `cudaSetDevice`; -1 on the host. */
SW_API int sw_comm_device_index(const sw_comm* comm);

/** The name of the network interface on which this rank talks to other machines. `*name` is `NULL`
 *  if shared memory reaches all the ranks. */
SW_API sw_status sw_comm_interface(const sw_comm* comm, sw_bytes** name);

/** Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by rank.
 *  A negative color gives `NULL`. Collective and blocking. The result may outlive `comm`. */
SW_API sw_status sw_comm_split(sw_comm* comm, int color, int key, sw_comm** out);

/** Allocates zeroed memory on the communicator's device, aligned to 256 bytes. On one machine
 *  peers address it directly, except over NCCL, so that this communicator's collectives on it
 *  stage no copy.
 *
 *  Collective and blocking, with the same `bytes` on every rank. */
SW_API sw_status sw_comm_alloc(sw_comm* comm, size_t bytes, void** out);

/** Frees what `sw_comm_alloc` returned. Collective and blocking; `NULL` is ignored. */
SW_API sw_status sw_comm_free(sw_comm* comm, void* memory);

/** Returns the communicator's failure, if it has had one, without waiting. */
SW_API sw_status sw_comm_check(sw_comm* comm);

/** Waits until this rank's calls so far are done. On CUDA a failure ends those calls
 *  with their results undefined, so after any other wait ask `sw_comm_check`. */
SW_API sw_status sw_comm_wait(sw_comm* comm);

/** Makes an operation for this communicator's reductions of floats: their sum times `scale`, which
 *  is rounded once. The ranks of a call must have the same scale. Not collective. */
SW_API sw_status sw_op_create_scaled_sum(double scale, sw_comm* comm, sw_op* op);

/** Frees such an operation. Calls that have been made with it are not affected. */
SW_API sw_status sw_op_destroy(sw_op op, sw_comm* comm);

/** Combines `send` over the ranks into every rank's `recv`. Collective. In place, they are equal.
 */
SW_API sw_status sw_all_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op,
                               sw_comm* comm, sw_stream stream);

/** Combines `send` over the ranks and leaves slice `rank` of the result in `recv`.
 *
 *  Collective. `send` holds `size * recv_count` elements; in place, `recv` is this rank's slice of
 *  it. */
SW_API sw_status sw_reduce_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype,
                                   sw_op op, sw_comm* comm, sw_stream stream);

/** Copies each rank's `send` to its slice of every rank's `recv`.
 *
 *  Collective. `recv` holds `size * send_count` elements; in place, `send` is this rank's slice of
 *  it. */
SW_API sw_status sw_all_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype,
                               sw_comm* comm, sw_stream stream);

/** Copies the root's `send` to every rank's `recv`. Collective. Only the root's `send` is used. In
 *  place, they are equal. */
SW_API sw_status sw_broadcast(const void* send, void* recv, size_t count, sw_dtype dtype, int root,
                              sw_comm* comm, sw_stream stream);

/** As `sw_all_reduce`, but only the root's `recv` is used. */
SW_API sw_status sw_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op,
                           int root, sw_comm* comm, sw_stream stream);

/** As `sw_all_gather`, but only the root's `recv` is used. */
SW_API sw_status sw_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype,
                           int root, sw_comm* comm, sw_stream stream);

/** Copies slice `r` of the root's `send` to rank `r`'s `recv`. Collective. Only the root's `send`
 *  is used; in place, the root's `recv` is its slice of it. */
SW_API sw_status sw_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype,
                            int root, sw_comm* comm, sw_stream stream);

/** Copies slice `j` of rank `i`'s `send` to slice `i` of rank `j`'s `recv`. Collective. Both hold
 *  `size * count` elements. In place, they are equal. */
SW_API sw_status sw_all_to_all(const void* send, void* recv, size_t count, sw_dtype dtype,
                               sw_comm* comm, sw_stream stream);

/* The next five are collectives with a count for each rank. Where a buffer has a part for each
 * rank, part `r` has `counts[r]` elements from element `offsets[r]` on. If `offsets` is `NULL`, the
 * parts follow one another. Both arrays are in host memory, and are read before the call returns.
 * Only this rank's own part may be in place, where it is the other buffer or its part of that.
 * Nothing else that is written may overlap. */

/** Copies part `j` of rank `i`'s `send` to part `i` of rank `j`'s `recv`, which must have the same
 *  count. */
SW_API sw_status sw_all_to_all_v(const void* send, const size_t* send_counts,
                                 const size_t* send_offsets, void* recv, const size_t* recv_counts,
                                 const size_t* recv_offsets, sw_dtype dtype, sw_comm* comm,
                                 sw_stream stream);

/** Copies each rank's `send` to its part of every rank's `recv`. All ranks give the same counts. */
SW_API sw_status sw_all_gather_v(const void* send, void* recv, const size_t* recv_counts,
                                 const size_t* recv_offsets, sw_dtype dtype, sw_comm* comm,
                                 sw_stream stream);

/** Combines `send` over the ranks and leaves part `rank` of the result in `recv`. All ranks give
 *  the same counts. */
SW_API sw_status sw_reduce_scatter_v(const void* send, const size_t* send_counts,
                                     const size_t* send_offsets, void* recv, sw_dtype dtype,
                                     sw_op op, sw_comm* comm, sw_stream stream);

/** Copies each rank's `send` to its part of the root's `recv`. Only the root's `recv`, counts and
 *  offsets are used. */
SW_API sw_status sw_gather_v(const void* send, size_t send_count, void* recv,
                             const size_t* recv_counts, const size_t* recv_offsets, sw_dtype dtype,
                             int root, sw_comm* comm, sw_stream stream);

/** Copies part `r` of the root's `send` to rank `r`'s `recv`. Only the root's `send`, counts and
 *  offsets are used. */
SW_API sw_status sw_scatter_v(const void* send, const size_t* send_counts,
                              const size_t* send_offsets, void* recv, size_t recv_count,
                              sw_dtype dtype, int root, sw_comm* comm, sw_stream stream);

/** Holds back what follows on `stream` until every rank has reached it. Collective. */
SW_API sw_status sw_barrier(sw_comm* comm, sw_stream stream);

/** The same, but ranks that give different names get an error that shows both. */
SW_API sw_status sw_barrier_named(const char* name, sw_comm* comm, sw_stream stream);

/** Sends to a rank that receives the same count and type. A send is done only once it has been
 *  received, so ranks that send to each other use `sw_send_recv`, a group, or `sw_isend`. */
SW_API sw_status sw_send(const void* send, size_t count, sw_dtype dtype, int to, sw_comm* comm,
                         sw_stream stream);
SW_API sw_status sw_recv(void* recv, size_t count, sw_dtype dtype, int from, sw_comm* comm,
                         sw_stream stream);

/** A send and a receive that make progress together, as a ring or a swap needs. The buffers must
 *  not overlap. */
SW_API sw_status sw_send_recv(const void* send, size_t send_count, int to, void* recv,
                              size_t recv_count, int from, sw_dtype dtype, sw_comm* comm,
                              sw_stream stream);

/** Opens a group, as `ncclGroupStart` does, for this communicator. Until its end the collectives,
 *  sends and receives above are only checked and kept. Any other call that waits for ranks returns
 *  `SW_ERROR_ORDER`, and tagged messages are not affected. Groups may nest. */
SW_API sw_status sw_group_start(sw_comm* comm);

/** Ends a group. The outermost end runs the collectives in order, and then all sends and receives
 *  together, after the earlier work on all of their streams. Those between two ranks match in
 *  order, whether or not the peer has a group, and a rank may send to itself. If the group is
 *  refused, as when a receive overlaps another buffer, it is closed and none of it runs. */
SW_API sw_status sw_group_end(sw_comm* comm);

/** Starts a tagged send or receive, as `MPI_Issend` and `MPI_Irecv` do. It matches the oldest open
 *  one of the other rank with the same `tag`, which is not negative, and never an `sw_send` or an
 *  `sw_recv`. Both must have the same count and type.
 *
 *  The buffer is used after the work that is now on `stream`, and until the request is done. The
 *  message holds up neither that stream, nor other messages, nor collectives, and makes progress
 *  without further calls. Any thread may call these, also while another is in a call on the
 *  communicator. They cannot be captured in a graph. */
SW_API sw_status sw_isend(const void* send, size_t count, sw_dtype dtype, int to, int64_t tag,
                          sw_comm* comm, sw_stream stream, sw_request** request);
SW_API sw_status sw_irecv(void* recv, size_t count, sw_dtype dtype, int from, int64_t tag,
                          sw_comm* comm, sw_stream stream, sw_request** request);

/** Waits up to `seconds` (0 polls, `INFINITY` has no limit of its own), and returns `SW_PENDING` if
 *  the request is not done. Any other status means that its buffer is free, on every stream. The
 *  communicator's timeout counts only the time that is spent in this call. Any thread may call it,
 *  again and again, and after the communicator is destroyed. */
SW_API sw_status sw_request_wait(sw_request* request, double seconds);

/** Frees the handle. A message that is not done goes on, and still needs its buffer. */
SW_API void sw_request_destroy(sw_request* request);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_COMM_H_ */
