/**
 * @file
 * Statuses, element types, devices and streams, and the conventions of the whole API.
 *
 * No call in this header is collective. These conventions hold in every header.
 *
 * **Calls**
 *
 * - A call that returns an `sw_status` returns `SW_OK` or an error, which `sw_last_error()`
 *   explains. Only a call that says so returns `SW_PENDING`.
 * - A call involves only the calling rank unless it is described as collective. Every rank must
 *   make a collective call. A blocking call returns when its work is done.
 * - If a collective call refuses one rank's arguments, that rank has not made the call, and the
 *   others go on waiting for it. However, a blocking call that sets something up, or that moves
 *   state or results, may give the error to every rank instead. No rank should repeat such a call
 *   alone.
 * - Counts are in elements unless the name says bytes. Pointers must be aligned for the type that
 *   they point to. A flag is set if it is not 0.
 *
 * **Structs**
 *
 * - Initialize a struct that begins with `struct_size` from its `SW_..._INIT` macro, or with
 *   `sw_defaults()`. This also applies to a struct that a call fills in. The defaults in this
 *   reference are the macro's values, and `NULL` options mean those defaults.
 * - An array of structs comes with its stride, which is exactly `sizeof` one of them.
 * - These sizes tell a later library which fields a program has. Structs grow only at their ends,
 *   and 0 in a new field selects the behaviour from before that field existed.
 *
 * **Ownership**
 *
 * - A call reads what it takes by pointer before it returns, unless it says otherwise. Buffers are
 *   the exception: they must stay valid until the work on the call's stream is done.
 * - The caller destroys each handle that it is given, including an `sw_bytes`. After an error the
 *   handle is `NULL`, except for the bytes that come with `SW_ERROR_WORKER`. Every `destroy`
 *   function accepts `NULL`.
 * - Any other pointer that a call gives belongs to the handle that it came from.
 *
 * **Threads and processes**
 *
 * - One thread at a time may use a handle, and it need not always be the same thread. Different
 *   handles are independent.
 * - A callback takes its `context` first, may run on a thread of the library, and must return.
 * - A forked child cannot use its parent's streams, communicators, engines or RPC handles.
 *   Destroying them in the child does nothing.
 */
#ifndef SHARDWISE_CORE_H_
#define SHARDWISE_CORE_H_

#include <stddef.h>
#include <stdint.h>

/** The major version of these headers. `sw_version()` gives the version of the loaded library. */
#define SW_VERSION_MAJOR 1
/** The minor version of these headers. */
#define SW_VERSION_MINOR 1
/** The patch version of these headers. */
#define SW_VERSION_PATCH 0

/** Marks a function that the library exports. */
#define SW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/**
 * The outcome of a call.
 *
 * After an error below 64 the handle is still usable, and the call did nothing unless it says
 * otherwise. Errors that later versions add will follow this rule too.
 *
 * After an error of 64 or more the communicator or engine has failed. Later calls repeat the error,
 * so destroy it. There are two exceptions: an RPC handle stays usable, and so does a communicator
 * if the only error is that the ranks asked it for different engines.
 */
typedef enum sw_status {
  /** The call succeeded. */
  SW_OK = 0,
  /** The work was still running when the time limit of a wait passed. This is not an error. */
  SW_PENDING = 1,

  SW_ERROR_ARGUMENT = 2,    /**< An argument or an environment variable is invalid. */
  SW_ERROR_ORDER = 3,       /**< Another call had to come first. */
  SW_ERROR_UNAVAILABLE = 4, /**< This build or this machine lacks what was asked for. */
  SW_ERROR_MEMORY = 5,      /**< There is not enough memory. */
  SW_ERROR_FILE = 6,        /**< A file is missing or damaged, or cannot be written. */
  SW_ERROR_WORKER = 7,      /**< A spawned worker or a remote function failed. */
  SW_ERROR_DIVERGED = 8,    /**< Training no longer advances: its steps are all skipped. */

  SW_ERROR_MISMATCH = 64, /**< The ranks made different calls. */
  SW_ERROR_TIMEOUT = 65,  /**< A rank did not arrive before the deadline. */
  SW_ERROR_PEER = 66,     /**< A rank died, left, aborted or was interrupted. */
  SW_ERROR_SYSTEM = 67,   /**< The operating system, CUDA, NCCL, MPI or UCX reported a failure. */

  SW_STATUS_32_BITS = 0x7FFFFFFF /**< Not a value. It keeps the enum 32 bits wide. */
} sw_status;

/**
 * The type of a tensor's elements.
 *
 * Kernels take the types up to `SW_U8`, and collectives take those up to `SW_F8_E5M2`. A frozen
 * parameter or a buffer may have any type, and keeps its type and its bits.
 *
 * `SW_F6_E2M3`, `SW_F6_E3M2` and `SW_F4` are packed. A shape counts their values, which must fill
 * whole bytes.
 */
typedef enum sw_dtype {
  SW_F64 = 0,  /**< A 64-bit float. */
  SW_F32 = 1,  /**< A 32-bit float (fp32). */
  SW_F16 = 2,  /**< An IEEE 16-bit float (fp16). */
  SW_BF16 = 3, /**< A bfloat16 (bf16). */
  SW_I64 = 4,  /**< A signed 64-bit integer. */
  SW_I32 = 5,  /**< A signed 32-bit integer. */
  SW_U8 = 6,   /**< An unsigned 8-bit integer, or a raw byte. */

  SW_I8 = 7,       /**< A signed 8-bit integer. */
  SW_I16 = 8,      /**< A signed 16-bit integer. */
  SW_U16 = 9,      /**< An unsigned 16-bit integer. */
  SW_U32 = 10,     /**< An unsigned 32-bit integer. */
  SW_U64 = 11,     /**< An unsigned 64-bit integer. */
  SW_BOOL = 12,    /**< A boolean in one byte. */
  SW_F8_E4M3 = 13, /**< An 8-bit float with 4 exponent bits and no infinity. */
  SW_F8_E5M2 = 14, /**< An 8-bit float with 5 exponent bits. */

  SW_F8_E4M3FNUZ = 15, /**< An 8-bit float with 4 exponent bits, no infinity and no -0. */
  SW_F8_E5M2FNUZ = 16, /**< An 8-bit float with 5 exponent bits, no infinity and no -0. */
  SW_F8_E8M0 = 17,     /**< An 8-bit power of two, as used for block scales. */
  SW_F6_E2M3 = 18,     /**< A packed 6-bit float with 2 exponent bits. */
  SW_F6_E3M2 = 19,     /**< A packed 6-bit float with 3 exponent bits. */
  SW_F4 = 20,          /**< A packed 4-bit float. */
  SW_C32 = 21,         /**< A complex number of 32 bits in all. */
  SW_C64 = 22,         /**< A complex number of 64 bits in all. */
  SW_C128 = 23,        /**< A complex number of 128 bits in all. */

  SW_DTYPE_32_BITS = 0x7FFFFFFF /**< Not a value. It keeps the enum 32 bits wide. */
} sw_dtype;

/** The kind of device that holds tensors and runs kernels. */
typedef enum sw_device {
  SW_DEVICE_HOST = 0,            /**< The CPU and its memory. */
  SW_DEVICE_CUDA = 1,            /**< An NVIDIA GPU. */
  SW_DEVICE_32_BITS = 0x7FFFFFFF /**< Not a value. It keeps the enum 32 bits wide. */
} sw_device;

/**
 * A queue that orders work.
 *
 * On CUDA it is the caller's `cudaStream_t`, and `NULL` is the legacy default stream. On the host
 * it is a queue from `sw_stream_create()`, and `NULL` means that a call does its work before it
 * returns.
 */
typedef void* sw_stream;

/** A byte string of any length, such as a text, a path, or a result from another process. */
typedef struct sw_bytes sw_bytes;

/**
 * Appends a copy of some data to a byte string.
 *
 * @param bytes The byte string.
 * @param data The data to copy.
 * @param size The size of `data` in bytes.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_bytes_append(sw_bytes* bytes, const void* data, size_t size);

/**
 * Returns the contents of a byte string.
 *
 * @param bytes The byte string. `NULL` counts as empty.
 * @return The contents, followed by a zero byte so that text can be printed. They belong to
 *     `bytes`, and are valid until the next append.
 */
SW_API const void* sw_bytes_data(const sw_bytes* bytes);

/**
 * Returns the length of a byte string.
 *
 * @param bytes The byte string. `NULL` counts as empty.
 * @return The number of bytes, without the zero byte that follows them.
 */
SW_API size_t sw_bytes_size(const sw_bytes* bytes);

/**
 * Frees a byte string that a call has returned.
 *
 * Do not call it on a byte string that the library passes to a callback.
 *
 * @param bytes The byte string, or `NULL`.
 */
SW_API void sw_bytes_destroy(sw_bytes* bytes);

/**
 * Returns the message of this thread's latest failed call.
 *
 * @return The message, cut at 2,047 bytes, or an empty string if no call has failed. It belongs to
 *     the library, and is valid until this thread's next failed call.
 */
SW_API const char* sw_last_error(void);

/**
 * Returns the version of the loaded library.
 *
 * @return A static string of the form `major.minor.patch`.
 */
SW_API const char* sw_version(void);

/**
 * Returns how many cores this process can keep busy.
 *
 * @return The number of cores that the process's affinity and its cgroups' quotas allow.
 */
SW_API int sw_usable_cores(void);

/**
 * Fills a struct with its defaults, for languages that cannot use the `SW_..._INIT` macros.
 *
 * The struct gets the macro's values, except that strides are left 0 for the caller to set.
 *
 * @param name The name of the macro, such as `"SW_ADAMW_INIT"`.
 * @param[out] options The struct to fill.
 * @param size The size of the caller's struct in bytes.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_defaults(const char* name, void* options, size_t size);

/**
 * Describes this machine's devices, vector instructions and transports, for people to read.
 *
 * The text also says why any of them is unavailable. This call initializes CUDA.
 *
 * @param[out] text Receives the description, which the caller destroys.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_info(sw_bytes** text);

/**
 * Sets the function through which this process ends waits for other ranks, as on Ctrl-C.
 *
 * Each thread that waits, whether the caller's or the library's, calls the function at least every
 * 0.1 s. If it returns anything but 0, the wait ends in `SW_ERROR_PEER`, and the communicator has
 * failed on all ranks. Waits that take `seconds` are not interrupted.
 *
 * A thread may still be in the previous function when this call returns.
 *
 * @param is_interrupted The function, which must not call the library. `NULL` removes it.
 * @param context The argument for `is_interrupted`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_set_interrupt(int (*is_interrupted)(void* context), void* context);

/**
 * Creates a host stream, which is a queue of work with a thread of its own.
 *
 * Any thread may add work to the stream or wait for it.
 *
 * @param[out] stream Receives the stream, which the caller frees with `sw_stream_destroy()`.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_stream_create(sw_stream* stream);

/**
 * Finishes the work of a host stream and frees the stream.
 *
 * The call does nothing if it is made from the stream's own work.
 *
 * @param stream The host stream, or `NULL`.
 */
SW_API void sw_stream_destroy(sw_stream stream);

/**
 * Queues a function on a host stream, to run after the work that is already there.
 *
 * @param function The function. It must not wait for this stream.
 * @param context The argument for `function`.
 * @param stream The host stream.
 * @return `SW_OK` or an error.
 */
SW_API sw_status sw_stream_enqueue(void (*function)(void* context), void* context,
                                   sw_stream stream);

/**
 * Waits for the work that has been queued on a host stream so far.
 *
 * Once a piece of work fails, the stream skips what follows, until this call has returned that
 * failure.
 *
 * @param stream The host stream.
 * @param seconds The longest time to wait. 0 polls, and `INFINITY` sets no limit.
 * @return `SW_OK` if the work is done, `SW_PENDING` if it is not, or an error.
 */
SW_API sw_status sw_stream_wait(sw_stream stream, double seconds);

#ifdef __cplusplus
}
#endif
#endif /* SHARDWISE_CORE_H_ */
