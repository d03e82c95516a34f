/* What every area of the API shares: statuses, element types, devices and streams.
 *
 * Conventions:
 * - Counts are in elements unless the name says bytes. Pointers are aligned to what they point to.
 * - A call is local unless it is marked collective. If one rank's arguments to a collective are
 *   refused, it has not made the call, and the others go on waiting for it. But a blocking call
 * that sets something up, or moves state or results, may give the error to every rank instead, so
 * no rank repeats such a call alone.
 * - A struct that begins with its size starts from its `SW_..._INIT` macro, or from `sw_defaults`.
 *   `NULL` options mean the defaults. An array of structs comes with its stride, which is exactly
 *   `sizeof` one of them. By these sizes a later library knows which fields a program has: structs
 *   grow only at their ends, and a new field's 0 means what was done without it.
 * - Unless a call says otherwise, what it takes by pointer is read before it returns; buffers are
 *   the exception, and must stay valid until the work on the call's stream is done.
 * - The caller destroys each handle that it is given, `sw_bytes` too. After an error it is `NULL`,
 *   except for the bytes that come with `SW_ERROR_WORKER`. Any other pointer that a call gives
 *   belongs to the handle that it came from.
 * - A handle is used by one thread at a time, which need not be the same one. Different handles are
 *   independent.
 * - A callback takes its `context` first, may run on a thread of the library, and must return.
 * - A forked child cannot use its parent's streams, communicators, engines or RPC handles, and
 *   destroying them there does nothing.
 * - Every `destroy` accepts `NULL`. */
#ifndef SHARDWISE_CORE_H_
#define SHARDWISE_CORE_H_

#include <stddef.h>
#include <stdint.h>

#define SW_VERSION_MAJOR 1
#define SW_VERSION_MINOR 0
#define SW_VERSION_PATCH 0

#define SW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sw_status {
  SW_OK = 0,
  /** Not an error: the work was still running when the time limit of a wait passed. */
  SW_PENDING = 1,

  /* Below 64, now and later: the handle is still usable, and unless the call says otherwise it did
   * nothing. */
  SW_ERROR_ARGUMENT = 2,    /**< An argument or an environment variable is invalid. */
  SW_ERROR_ORDER = 3,       /**< Another call had to come first. */
  SW_ERROR_UNAVAILABLE = 4, /**< This build or this machine lacks what was asked for. */
  SW_ERROR_MEMORY = 5,      /**< There is not enough memory. */
  SW_ERROR_FILE = 6,        /**< A file is missing or damaged, or cannot be written. */
  SW_ERROR_WORKER = 7,      /**< A spawned worker or a remote function failed. */
  SW_ERROR_DIVERGED = 8,    /**< Training no longer advances: its steps are all skipped. */

  /* From 64 on: the communicator or engine has failed. Later calls repeat the error; destroy it.
   * RPC goes on, and so does a communicator if only the engines asked of it differ. */
  SW_ERROR_MISMATCH = 64, /**< The ranks made different calls. */
  SW_ERROR_TIMEOUT = 65,  /**< A rank did not arrive before the deadline. */
  SW_ERROR_PEER = 66,     /**< A rank died, left, aborted or was interrupted. */
  SW_ERROR_SYSTEM = 67,   /**< The operating system, CUDA, NCCL, MPI or UCX reported a failure. */

  SW_STATUS_32_BITS = 0x7FFFFFFF
} sw_status;

typedef enum sw_dtype {
  /* Kernels and collectives take these. */
  SW_F64 = 0,
  SW_F32 = 1,
  SW_F16 = 2,
  SW_BF16 = 3,
  SW_I64 = 4,
  SW_I32 = 5,
  SW_U8 = 6,

  /* The rest are for frozen parameters and buffers, which keep their type and bits. Collectives
   * take these too. */
  SW_I8 = 7,
  SW_I16 = 8,
  SW_U16 = 9,
  SW_U32 = 10,
  SW_U64 = 11,
  SW_BOOL = 12,
  SW_F8_E4M3 = 13,
  SW_F8_E5M2 = 14,

  /* These are only stored. */
  SW_F8_E4M3FNUZ = 15,
  SW_F8_E5M2FNUZ = 16,
  SW_F8_E8M0 = 17,
  /* A shape counts the packed values of these three, which must fill whole bytes. */
  SW_F6_E2M3 = 18,
  SW_F6_E3M2 = 19,
  SW_F4 = 20,
  /* Complex numbers of so many bits. */
  SW_C32 = 21,
  SW_C64 = 22,
  SW_C128 = 23,

  SW_DTYPE_32_BITS = 0x7FFFFFFF
} sw_dtype;

typedef enum sw_device {
  SW_DEVICE_HOST = 0,
  SW_DEVICE_CUDA = 1,
  SW_DEVICE_32_BITS = 0x7FFFFFFF
} sw_device;

/** Orders work.
 *
 *  On CUDA it is the caller's `cudaStream_t`, and `NULL` is the legacy default stream. On the host
 *  it is a queue from `sw_stream_create`, and `NULL` means that the call does its work before it
 *  returns. */
typedef void* sw_stream;

/** Bytes of any number, which one process hands to another. */
typedef struct sw_bytes sw_bytes;

/** Adds a copy of `data` to the end. */
SW_API sw_status sw_bytes_append(sw_bytes* bytes, const void* data, size_t size);

/** Followed by a zero byte, so that text can be printed. Valid until the next append. `NULL` counts
 *  as empty. */
SW_API const void* sw_bytes_data(const sw_bytes* bytes);
SW_API size_t sw_bytes_size(const sw_bytes* bytes);

/** For bytes that a call returned, and not for those that a callback is given. */
SW_API void sw_bytes_destroy(sw_bytes* bytes);

/** The message of this thread's latest failed call, or "". Valid until its next failed call,
 *  and cut at 2,047 bytes. */
SW_API const char* sw_last_error(void);

/** The loaded library's version, as "major.minor.patch". */
SW_API const char* sw_version(void);

/** How many cores this process can keep busy, given its affinity and its cgroups' quotas. */
SW_API int sw_usable_cores(void);

/** For languages that cannot use the macros: fills a struct of `size` bytes as the macro `name`
 *  does, such as "SW_ADAMW_INIT". Strides are left 0, for the caller to set. */
SW_API sw_status sw_defaults(const char* name, void* options, size_t size);

/** Describes, for people, the devices, vector instructions and transports of this machine, and why
 *  any is unavailable. Initializes CUDA. */
SW_API sw_status sw_info(sw_bytes** text);

/** Sets the process's way to end waits for other ranks, as on Ctrl-C; `NULL` removes it. Each
 *  thread that waits, the caller's or the library's, calls `is_interrupted` at least every 0.1 s.
 *  If that gives anything but 0, the wait ends in `SW_ERROR_PEER`, and its communicator has failed
 *  on all ranks. It must not call the library. Waits with `seconds` are not interrupted. A thread
 *  may still be in the earlier function when this returns. */
SW_API sw_status sw_set_interrupt(int (*is_interrupted)(void* context), void* context);

/** Creates a host stream: a queue with a thread of its own. Any thread may add work to it or
 *  wait for it. */
SW_API sw_status sw_stream_create(sw_stream* stream);

/** Finishes the work of a host stream and frees it. From its own work it does nothing. */
SW_API void sw_stream_destroy(sw_stream stream);

/** Has a host stream call `function(context)` in its turn. The function must not wait for that
 *  stream. */
SW_API sw_status sw_stream_enqueue(void (*function)(void* context), void* context,
                                   sw_stream stream);

/** Waits up to `seconds` (0 polls, `INFINITY` has no limit) for the work queued on a host stream so
 *  far, and returns `SW_PENDING` if it is not done.
 *
 *  Once a piece of work fails, the stream skips what follows, until this call has returned that
 *  failure. */
SW_API sw_status sw_stream_wait(sw_stream stream, double seconds);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_CORE_H_ */
