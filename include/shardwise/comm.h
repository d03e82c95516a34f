/**
 * @file
 * Communicators, collectives and point-to-point messages.
 *
 * Every rank makes a collective call in the same order, and with the same count, type, operation
 * and root. A communicator runs its calls in the order in which they were made, whatever their
 * streams. Below, `rank` is this rank and `size` is the number of ranks.
 *
 * The buffers `send` and `recv` belong to the caller, and are on the communicator's device. They
 * must not overlap, unless they are in place as each call defines it.
 *
 * The collectives whose names end in `_v` take a count for each rank. Where a buffer has a part for
 * each rank, part `r` has `counts[r]` elements and starts at element `offsets[r]`. If `offsets` is
 * `NULL`, the parts follow one another. Both arrays are in host memory, and are read before the
 * call returns. Only this rank's own part may be in place, which means that it is the other buffer,
 * or this rank's part of the other buffer. Nothing else that is written may overlap.
 */
#ifndef SHARDWISE_COMM_H_
#define SHARDWISE_COMM_H_

#include "shardwise/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/** A communicator: a set of ranks that run collectives together on one kind of device. */
typedef struct sw_comm sw_comm;

/** A tagged message that `sw_isend()` or `sw_irecv()` has started. */
typedef struct sw_request sw_request;

/**
 * The operation by which a reduction combines the ranks' values.
 *
 * Floats of 8 and 16 bits are combined in fp32 and rounded once. `SW_F8_E4M3` has no infinity, so a
 * result past its range becomes its largest value. `sw_op_create_scaled_sum()` makes further
 * operations.
 */
typedef enum sw_op {
  /** The sum. It wraps for integers, and is a logical or for `SW_BOOL`. */
  SW_OP_SUM = 0,
  /** The average. For integers it is exact, then rounded toward zero. `SW_BOOL` has none. */
  SW_OP_AVG = 1,
  /** The product. It wraps for integers, and is a logical and for `SW_BOOL`. */
  SW_OP_PROD = 2,
  /** The minimum. It is NaN if any value is. */
  SW_OP_MIN = 3,
  /** The maximum. It is NaN if any value is. */
  SW_OP_MAX = 4,
  /** The bitwise and, for integers and `SW_BOOL`. */
  SW_OP_AND = 5,
  /** The bitwise or, for integers and `SW_BOOL`. */
  SW_OP_OR = 6,
  /** The bitwise exclusive or, for integers and `SW_BOOL`. */
  SW_OP_XOR = 7,
  /** Not a value. It keeps the enum 32 bits wide. */
  SW_OP_32_BITS = 0x7FFFFFFF
} sw_op;

/**
 * A framework's key-value store, through which the ranks find each other.
 *
 * The library calls the store only within `sw_comm_create()`, on the calling thread. A store can be
 * used again, but communicators that form at the same time need different `job` names.
 */
typedef struct sw_store {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The first argument of each callback. Default: `NULL`. */
  void* context;
  /** Stores `bytes` bytes from `value` under `key`, in place of any earlier value. Required. */
  sw_status (*set)(void* context, const char* key, const void* value, size_t bytes);
  /**
   * Copies the value of `key`, which has exactly `bytes` bytes, to `value`. If the key is not set,
   * it returns `SW_PENDING` without waiting. Required.
   */
  sw_status (*get)(void* context, const char* key, void* value, size_t bytes);
} sw_store;

/** Initializes an `sw_store` that has no callbacks yet. */
#define SW_STORE_INIT \
  { sizeof(sw_store), NULL, NULL, NULL }

/**
 * A framework's own messaging, in the manner of `MPI_Isend`, `MPI_Irecv` and `MPI_Test`.
 *
 * The ranks find each other through the transport, and every collective on the host uses it between
 * machines. A message has at most 4 MiB of host memory and is never empty. Messages with the same
 * two ranks and tag match in order, and matching messages have the same size.
 *
 * No callback may wait for another rank, and each may return `SW_ERROR_PEER` if the other rank is
 * gone. The callbacks are called one at a time, from any thread, until the communicator and
 * everything made from it, including engines, have been destroyed.
 *
 * After a failure, or after a destroy while tagged messages are open, a message may never be tested
 * again. Its memory then stays valid for good. If `sw_comm_create()` itself fails, another attempt
 * needs a transport on which no such message is left.
 */
typedef struct sw_transport {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The first argument of each callback. Default: `NULL`. */
  void* context;
  /**
   * Starts to send `bytes` bytes from `data` to rank `to` under `tag`, and stores a handle for
   * `test` in `*request`. Required.
   */
  sw_status (*send)(void* context, const void* data, size_t bytes, int to, int tag, void** request);
  /**
   * Starts to receive `bytes` bytes into `data` from rank `from` under `tag`, and stores a handle
   * for `test` in `*request`. Required.
   */
  sw_status (*receive)(void* context, void* data, size_t bytes, int from, int tag, void** request);
  /**
   * Returns `SW_PENDING` while `request` is under way, and then `SW_OK`, which ends the request.
   * Required.
   */
  sw_status (*test)(void* context, void* request);
  /**
   * If set, the transport also replaces shared memory between the ranks of one machine. Default: 0.
   */
  int32_t within_machines;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_transport;

/** Initializes an `sw_transport` that has no callbacks yet. */
#define SW_TRANSPORT_INIT \
  { sizeof(sw_transport), NULL, NULL, NULL, NULL, 0, 0 }

/**
 * The options of `sw_comm_create()`.
 *
 * By default the ranks find each other as their launcher says. To choose another way, which works
 * across machines, set at most one of `master`, `mpi_comm`, `store` and `transport`.
 */
typedef struct sw_comm_options {
  /** The size of this struct, which its initializer sets. */
  size_t struct_size;
  /** The device that holds the buffers of the collectives. Default: `SW_DEVICE_HOST`. */
  sw_device device;
  /** The index of the GPU. Default: -1, which is the local rank's GPU or the only visible one. */
  int32_t device_index;
  /**
   * This process's rank. Default: -1. If `rank` and `size` are both -1, they come from `mpi_comm`
   * or else from the launcher. Without a launcher there is a single rank.
   */
  int32_t rank;
  /** The number of ranks. Default: -1, which finds it in the same way as `rank`. */
  int32_t size;
  /**
   * A name that the ranks share and no other running job has. Ranks on one machine need only this,
   * `rank` and `size`. Default: `NULL`, which takes the launcher's name for the job.
   */
  const char* job;
  /**
   * The seconds that any wait for other ranks may last. Default: 0, which takes
   * `SHARDWISE_TIMEOUT`, or 600 if that is not set.
   */
  double timeout;

  /** The `host:port` at which rank 0 listens until all ranks have joined. Default: `NULL`. */
  const char* master;
  /**
   * A pointer to the `MPI_Comm_c2f` value of the ranks' MPI communicator, which the library
   * duplicates. Default: `NULL`.
   *
   * The caller initializes and finalizes MPI. Across machines MPI must allow threads. At the level
   * `MPI_THREAD_SERIALIZED`, the caller must not call MPI while Shardwise has work under way.
   */
  const int* mpi_comm;
  /** A key-value store through which the ranks find each other. Default: `NULL`. */
  const sw_store* store;
  /**
   * A framework's messaging, through which the ranks find and reach each other. Default: `NULL`.
   */
  const sw_transport* transport;

  /**
   * If set, the communicator is meant only to create engines and to carry small values. Set it on
   * every rank or on none. Default: 0.
   *
   * Over NCCL a lightweight communicator takes a sixteenth of the GPU memory. In return its large
   * calls are slow, and the first send, receive, gather, scatter or all-to-all between two ranks
   * blocks until both have called. On a GPU it has no `sw_isend()` or `sw_irecv()`. Its splits are
   * lightweight too. Engines are equally fast either way.
   */
  int32_t lightweight;
  /** Reserved. It must be 0. */
  int32_t reserved;
} sw_comm_options;

/** Initializes an `sw_comm_options` with the defaults. */
#define SW_COMM_OPTIONS_INIT \
  { sizeof(sw_comm_options), SW_DEVICE_HOST, -1, -1, -1, NULL, 0.0, NULL, NULL, NULL, NULL, 0, 0 }

/**
 * Gives this process's rank and the number of ranks, as its launcher states them.
 *
 * This call is not collective, and does not join the other ranks.
 *
 * @param[out] rank Receives this process's rank.
 * @param[out] size Receives the number of ranks.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_job_place(int* rank, int* size);

/**
 * Joins the other ranks of the job in a new communicator.
 *
 * This call is collective and blocking.
 *
 * @param options The options, or `NULL` for the defaults.
 * @param[out] comm Receives the communicator, which the caller frees with `sw_comm_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_create(const sw_comm_options* options, sw_comm** comm);

/**
 * Frees a communicator, together with its memory from `sw_comm_alloc()`.
 *
 * The call first waits for this rank's queued calls and tagged messages, unless the communicator
 * has failed. An `sw_irecv()` that no send has matched is cancelled. With the p2p backend the call
 * gives the other ranks a second to unmap the memory.
 *
 * This call is not collective. A rank that still waits for this one gets an error.
 *
 * @param comm The communicator, or `NULL`.
 */
SW_API void sw_comm_destroy(sw_comm* comm);

/**
 * Makes a communicator fail on all ranks with `SW_ERROR_PEER`, unless it has failed already.
 *
 * Calls that wait for other ranks end, and so do queued calls. Other communicators go on, including
 * this one's splits and engines. The communicator must still be destroyed afterwards.
 *
 * This call is not collective. Any thread may make it, even while another thread is in a call on
 * the communicator.
 *
 * @param comm The communicator.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_abort(sw_comm* comm);

/**
 * Returns this process's rank in a communicator.
 *
 * This call is not collective.
 *
 * @param comm The communicator.
 * @return The rank, counted from 0, or -1 if `comm` is `NULL`.
 */
SW_API int sw_comm_rank(const sw_comm* comm);

/**
 * Returns the number of ranks in a communicator.
 *
 * This call is not collective.
 *
 * @param comm The communicator.
 * @return The number of ranks, or -1 if `comm` is `NULL`.
 */
SW_API int sw_comm_size(const sw_comm* comm);

/**
 * Returns the index of a communicator's GPU.
 *
 * This call is not collective.
 *
 * @param comm The communicator.
 * @return The index as `cudaSetDevice` takes it, or -1 for a communicator on the host.
 */
SW_API int sw_comm_device_index(const sw_comm* comm);

/**
 * Gives the name of the network interface on which this rank talks to other machines.
 *
 * This call is not collective.
 *
 * @param comm The communicator.
 * @param[out] name Receives the name, which the caller destroys, or `NULL` if shared memory reaches
 *     all the ranks.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_interface(const sw_comm* comm, sw_bytes** name);

/**
 * Splits a communicator into new ones, each made of the ranks that pass the same color.
 *
 * This call is collective and blocking.
 *
 * @param comm The communicator to split.
 * @param color Selects this rank's new communicator. With a negative color the rank joins none.
 * @param key Orders the ranks of the new communicator. Equal keys are ordered by rank in `comm`.
 * @param[out] out Receives the new communicator, or `NULL` for a negative color. The caller
 *     destroys it, and it may outlive `comm`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_split(sw_comm* comm, int color, int key, sw_comm** out);

/**
 * Allocates zeroed memory on a communicator's device, which its collectives use without a copy.
 *
 * On one machine the other ranks address this memory directly, so this communicator's collectives
 * need not stage it. That does not apply over NCCL.
 *
 * This call is collective and blocking.
 *
 * @param comm The communicator.
 * @param bytes The size of the memory, which must be the same on every rank.
 * @param[out] out Receives the address, aligned to 256 bytes. The memory lasts until
 *     `sw_comm_free()` or `sw_comm_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_alloc(sw_comm* comm, size_t bytes, void** out);

/**
 * Frees memory from `sw_comm_alloc()`.
 *
 * This call is collective and blocking.
 *
 * @param comm The communicator that allocated the memory.
 * @param memory The address that `sw_comm_alloc()` gave. `NULL` is ignored.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_free(sw_comm* comm, void* memory);

/**
 * Tells whether a communicator has failed, without waiting.
 *
 * This call is not collective.
 *
 * @param comm The communicator.
 * @return The communicator's failure, or `SW_OK` if it has had none.
 */
SW_API sw_status sw_comm_check(sw_comm* comm);

/**
 * Waits until the calls that this rank has made on a communicator are done.
 *
 * On CUDA a failure ends those calls and leaves their results undefined. If you wait for them in
 * any other way, call `sw_comm_check()` afterwards. This call is not collective.
 *
 * @param comm The communicator.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_comm_wait(sw_comm* comm);

/**
 * Creates a reduction that sums floats and multiplies the sum by a scale, rounding once.
 *
 * This call is not collective, but all ranks of a reduction must use the same scale.
 *
 * @param comm The communicator whose reductions may use the operation.
 * @param scale The factor for the sum. It must be finite.
 * @param[out] op Receives the operation, which the caller frees with `sw_op_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_op_create_scaled_sum(sw_comm* comm, double scale, sw_op* op);

/**
 * Frees an operation from `sw_op_create_scaled_sum()`.
 *
 * Calls that have already been made with the operation are not affected. This call is not
 * collective.
 *
 * @param comm The communicator for which the operation was created.
 * @param op The operation.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_op_destroy(sw_comm* comm, sw_op op);

/**
 * Combines the values of all ranks, and gives every rank the result.
 *
 * This call is collective. It is in place if `send == recv`.
 *
 * @param send This rank's `count` elements.
 * @param[out] recv Receives the `count` elements of the result.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param op The reduction.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_all_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op,
                               sw_comm* comm, sw_stream stream);

/**
 * Combines the values of all ranks, and gives each rank its slice of the result.
 *
 * This call is collective. It is in place if `recv == send + rank * recv_count`.
 *
 * @param send This rank's `size * recv_count` elements.
 * @param[out] recv Receives slice `rank` of the result.
 * @param recv_count The number of elements in each slice.
 * @param dtype The type of the elements.
 * @param op The reduction.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_reduce_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype,
                                   sw_op op, sw_comm* comm, sw_stream stream);

/**
 * Gives every rank the values of all ranks, in rank order.
 *
 * This call is collective. It is in place if `send == recv + rank * send_count`.
 *
 * @param send This rank's `send_count` elements.
 * @param[out] recv Receives `size * send_count` elements. Slice `r` comes from rank `r`.
 * @param send_count The number of elements that each rank sends.
 * @param dtype The type of the elements.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_all_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype,
                               sw_comm* comm, sw_stream stream);

/**
 * Copies one rank's values to every rank.
 *
 * This call is collective. It is in place if `send == recv`.
 *
 * @param send The `count` elements to copy. Only the root's argument is used.
 * @param[out] recv Receives the `count` elements, on the root too.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param root The rank that sends.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_broadcast(const void* send, void* recv, size_t count, sw_dtype dtype, int root,
                              sw_comm* comm, sw_stream stream);

/**
 * Combines the values of all ranks, and gives one rank the result.
 *
 * This call is collective. It is in place if `send == recv`.
 *
 * @param send This rank's `count` elements.
 * @param[out] recv Receives the `count` elements of the result. Only the root's argument is used.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param op The reduction.
 * @param root The rank that receives the result.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op,
                           int root, sw_comm* comm, sw_stream stream);

/**
 * Gives one rank the values of all ranks, in rank order.
 *
 * This call is collective. It is in place if `send == recv + root * send_count` on the root.
 *
 * @param send This rank's `send_count` elements.
 * @param[out] recv Receives `size * send_count` elements. Only the root's argument is used.
 * @param send_count The number of elements that each rank sends.
 * @param dtype The type of the elements.
 * @param root The rank that receives.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype,
                           int root, sw_comm* comm, sw_stream stream);

/**
 * Gives each rank its slice of one rank's values.
 *
 * This call is collective. It is in place if `recv == send + root * recv_count` on the root.
 *
 * @param send The `size * recv_count` elements to distribute. Only the root's argument is used.
 * @param[out] recv Receives slice `rank` of the root's `send`.
 * @param recv_count The number of elements in each slice.
 * @param dtype The type of the elements.
 * @param root The rank that sends.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype,
                            int root, sw_comm* comm, sw_stream stream);

/**
 * Sends a different slice from every rank to every rank.
 *
 * Slice `j` of `send` on rank `i` goes to slice `i` of `recv` on rank `j`. This call is collective.
 * It is in place if `send == recv`.
 *
 * @param send This rank's `size * count` elements.
 * @param[out] recv Receives `size * count` elements.
 * @param count The number of elements in each slice.
 * @param dtype The type of the elements.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_all_to_all(const void* send, void* recv, size_t count, sw_dtype dtype,
                               sw_comm* comm, sw_stream stream);

/**
 * Sends a part of any length from every rank to every rank.
 *
 * Part `j` of `send` on rank `i` goes to part `i` of `recv` on rank `j`, which must have the same
 * count. This call is collective. Only this rank's own part may be in place.
 *
 * @param send The parts to send.
 * @param send_counts The number of elements to send to each rank.
 * @param send_offsets The first element of each part of `send`, or `NULL` for consecutive parts.
 * @param[out] recv Receives a part from each rank.
 * @param recv_counts The number of elements to receive from each rank.
 * @param recv_offsets The first element of each part of `recv`, or `NULL` for consecutive parts.
 * @param dtype The type of the elements.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_all_to_all_v(const void* send, const size_t* send_counts,
                                 const size_t* send_offsets, void* recv, const size_t* recv_counts,
                                 const size_t* recv_offsets, sw_dtype dtype, sw_comm* comm,
                                 sw_stream stream);

/**
 * Gives every rank the values of all ranks, where each rank has its own count.
 *
 * This call is collective. It is in place if `send` is this rank's part of `recv`.
 *
 * @param send This rank's `recv_counts[rank]` elements.
 * @param[out] recv Receives a part from each rank.
 * @param recv_counts The number of elements from each rank. All ranks give the same counts.
 * @param recv_offsets The first element of each part of `recv`, or `NULL` for consecutive parts.
 * @param dtype The type of the elements.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_all_gather_v(const void* send, void* recv, const size_t* recv_counts,
                                 const size_t* recv_offsets, sw_dtype dtype, sw_comm* comm,
                                 sw_stream stream);

/**
 * Combines the values of all ranks, and gives each rank a part of the result with its own count.
 *
 * This call is collective. It is in place if `recv` is this rank's part of `send`.
 *
 * @param send This rank's values, with a part for each rank.
 * @param send_counts The number of elements in each part. All ranks give the same counts.
 * @param send_offsets The first element of each part of `send`, or `NULL` for consecutive parts.
 * @param[out] recv Receives part `rank` of the result.
 * @param dtype The type of the elements.
 * @param op The reduction.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_reduce_scatter_v(const void* send, const size_t* send_counts,
                                     const size_t* send_offsets, void* recv, sw_dtype dtype,
                                     sw_op op, sw_comm* comm, sw_stream stream);

/**
 * Gives one rank the values of all ranks, where each rank has its own count.
 *
 * This call is collective. Only the root's `recv`, `recv_counts` and `recv_offsets` are used. The
 * call is in place if the root's `send` is its part of `recv`.
 *
 * @param send This rank's `send_count` elements.
 * @param send_count The number of elements that this rank sends.
 * @param[out] recv Receives a part from each rank.
 * @param recv_counts The number of elements from each rank.
 * @param recv_offsets The first element of each part of `recv`, or `NULL` for consecutive parts.
 * @param dtype The type of the elements.
 * @param root The rank that receives.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_gather_v(const void* send, size_t send_count, void* recv,
                             const size_t* recv_counts, const size_t* recv_offsets, sw_dtype dtype,
                             int root, sw_comm* comm, sw_stream stream);

/**
 * Gives each rank a part of one rank's values, where each part has its own count.
 *
 * This call is collective. Only the root's `send`, `send_counts` and `send_offsets` are used. The
 * call is in place if the root's `recv` is its part of `send`.
 *
 * @param send The values, with a part for each rank.
 * @param send_counts The number of elements for each rank.
 * @param send_offsets The first element of each part of `send`, or `NULL` for consecutive parts.
 * @param[out] recv Receives part `rank` of the root's `send`.
 * @param recv_count The number of elements that this rank receives.
 * @param dtype The type of the elements.
 * @param root The rank that sends.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_scatter_v(const void* send, const size_t* send_counts,
                              const size_t* send_offsets, void* recv, size_t recv_count,
                              sw_dtype dtype, int root, sw_comm* comm, sw_stream stream);

/**
 * Holds back the later work on a stream until every rank has reached this barrier.
 *
 * This call is collective.
 *
 * @param comm The communicator.
 * @param stream The stream to hold back.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_barrier(sw_comm* comm, sw_stream stream);

/**
 * Holds back the later work on a stream until every rank has reached a barrier of the same name.
 *
 * This call is collective. Ranks that give different names get an error that shows both.
 *
 * @param name The name of the barrier.
 * @param comm The communicator.
 * @param stream The stream to hold back.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_barrier_named(const char* name, sw_comm* comm, sw_stream stream);

/**
 * Sends values to one rank, which receives them with the same count and type.
 *
 * Only the two ranks take part. A send is done only once it has been received, so ranks that send
 * to each other must use `sw_send_recv()`, a group, or `sw_isend()`.
 *
 * @param send The elements to send.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param to The rank that receives.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_send(const void* send, size_t count, sw_dtype dtype, int to, sw_comm* comm,
                         sw_stream stream);

/**
 * Receives values from one rank, which sends them with the same count and type.
 *
 * Only the two ranks take part.
 *
 * @param[out] recv Receives the elements.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param from The rank that sends.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_recv(void* recv, size_t count, sw_dtype dtype, int from, sw_comm* comm,
                         sw_stream stream);

/**
 * Runs a send and a receive that make progress together, as a ring or a swap needs.
 *
 * Only this rank and the ranks that it names take part. The buffers must not overlap.
 *
 * @param send The elements to send.
 * @param send_count The number of elements to send.
 * @param to The rank to send to.
 * @param[out] recv Receives the incoming elements.
 * @param recv_count The number of elements to receive.
 * @param from The rank to receive from.
 * @param dtype The type of the elements in both buffers.
 * @param comm The communicator.
 * @param stream The stream that orders the work.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_send_recv(const void* send, size_t send_count, int to, void* recv,
                              size_t recv_count, int from, sw_dtype dtype, sw_comm* comm,
                              sw_stream stream);

/**
 * Opens a group of calls on one communicator, as `ncclGroupStart` does.
 *
 * Until `sw_group_end()`, the communicator's collectives, sends and receives are only checked and
 * recorded. Any other call that waits for ranks returns `SW_ERROR_ORDER`. Tagged messages are not
 * affected. Groups may nest. This call is not collective.
 *
 * @param comm The communicator.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_group_start(sw_comm* comm);

/**
 * Closes a group of calls, and runs them if it is the outermost group.
 *
 * The collectives run first, in order. All sends and receives then run together, after the earlier
 * work on all of their streams. Messages between two ranks match in order, and a rank may send to
 * itself. The other ranks must make the matching calls, but they need not use a group.
 *
 * If the group is refused, as when a receive overlaps another buffer, it is closed and none of it
 * runs.
 *
 * @param comm The communicator.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_group_end(sw_comm* comm);

/**
 * Starts to send a tagged message, as `MPI_Issend` does.
 *
 * The message matches the other rank's oldest open `sw_irecv()` from this rank with the same tag,
 * which must have the same count and type. It never matches an `sw_recv()`. It makes progress
 * without further calls, and holds up neither the stream, nor other messages, nor collectives.
 *
 * Only the two ranks take part. Any thread may make this call, even while another thread is in a
 * call on the communicator. It cannot be captured in a CUDA graph.
 *
 * @param send The elements to send. The buffer is in use until the request is done.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param to The rank that receives.
 * @param tag The tag, which must not be negative.
 * @param comm The communicator.
 * @param stream The buffer is read after the work that is now on this stream.
 * @param[out] request Receives the request, which the caller frees with `sw_request_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_isend(const void* send, size_t count, sw_dtype dtype, int to, int64_t tag,
                          sw_comm* comm, sw_stream stream, sw_request** request);

/**
 * Starts to receive a tagged message, as `MPI_Irecv` does.
 *
 * The message matches the other rank's oldest open `sw_isend()` to this rank with the same tag,
 * which must have the same count and type. It never matches an `sw_send()`. It makes progress
 * without further calls, and holds up neither the stream, nor other messages, nor collectives.
 *
 * Only the two ranks take part. Any thread may make this call, even while another thread is in a
 * call on the communicator. It cannot be captured in a CUDA graph.
 *
 * @param[out] recv Receives the elements. The buffer is in use until the request is done.
 * @param count The number of elements.
 * @param dtype The type of the elements.
 * @param from The rank that sends.
 * @param tag The tag, which must not be negative.
 * @param comm The communicator.
 * @param stream The buffer is written after the work that is now on this stream.
 * @param[out] request Receives the request, which the caller frees with `sw_request_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_irecv(void* recv, size_t count, sw_dtype dtype, int from, int64_t tag,
                          sw_comm* comm, sw_stream stream, sw_request** request);

/**
 * Waits for a tagged message.
 *
 * The communicator's timeout counts only the time that is spent in this call. Any thread may make
 * the call, any number of times, even after the communicator has been destroyed. This call is not
 * collective.
 *
 * @param request The request from `sw_isend()` or `sw_irecv()`.
 * @param seconds The longest time to wait. 0 polls, and `INFINITY` sets no limit of its own.
 * @return `SW_PENDING` if the message is not done. Any other status means that its buffer is free
 *     for use on every stream.
 */
SW_API sw_status sw_request_wait(sw_request* request, double seconds);

/**
 * Frees the handle of a tagged message.
 *
 * A message that is not done goes on, and still needs its buffer. This call is not collective.
 *
 * @param request The request, or `NULL`.
 */
SW_API void sw_request_destroy(sw_request* request);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_COMM_H_ */
