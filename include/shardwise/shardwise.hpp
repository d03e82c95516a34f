/**
 * @file
 * C++ owners for the handles of the C API, and its errors as exceptions.
 *
 * This header needs C++17. Pass an owner's `get()` to the C functions, and their status to
 * sw::check(). A function here is collective if the C function that it calls is.
 */
#pragma once

#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "shardwise/shardwise.h"

/** The C++ helpers of Shardwise. */
namespace sw {

/** The exception for a failed call. Its `what()` is the message from `sw_last_error()`. */
class Error : public std::runtime_error {
 public:
  /**
   * Makes the exception for this thread's latest failed call.
   *
   * @param status The status that the call returned.
   */
  explicit Error(sw_status status) : std::runtime_error(sw_last_error()), status_(status) {}

  /**
   * Tells which kind of error this is.
   *
   * @return The status that the failed call returned.
   */
  sw_status status() const { return status_; }

 private:
  sw_status status_;
};

/**
 * Throws sw::Error if a status is an error. `SW_PENDING` is not an error.
 *
 * @param status The status that a C function has just returned on this thread.
 * @return `status`, which is `SW_OK` or `SW_PENDING`.
 */
inline sw_status check(sw_status status) {
  if (status != SW_OK && status != SW_PENDING) throw Error(status);
  return status;
}

/**
 * The deleter with which a `std::unique_ptr` frees a handle.
 *
 * @tparam T The handle's type.
 * @tparam Destroy The C function that frees the handle.
 */
template <class T, void (*Destroy)(T*)>
struct Deleter {
  /**
   * Frees a handle.
   *
   * @param handle The handle.
   */
  void operator()(T* handle) const { Destroy(handle); }
};

/** Owns an `sw_bytes`. */
using Bytes = std::unique_ptr<sw_bytes, Deleter<sw_bytes, sw_bytes_destroy>>;
/** Owns an `sw_checkpoint`. */
using Checkpoint = std::unique_ptr<sw_checkpoint, Deleter<sw_checkpoint, sw_checkpoint_destroy>>;
/** Owns an `sw_comm`. */
using Comm = std::unique_ptr<sw_comm, Deleter<sw_comm, sw_comm_destroy>>;
/** Owns an `sw_context`. */
using Context = std::unique_ptr<sw_context, Deleter<sw_context, sw_context_destroy>>;
/** Owns an `sw_engine`. */
using Engine = std::unique_ptr<sw_engine, Deleter<sw_engine, sw_engine_destroy>>;
/** Owns an `sw_stream` on the host. */
using HostStream = std::unique_ptr<void, Deleter<void, sw_stream_destroy>>;
/** Owns an `sw_request`. */
using Request = std::unique_ptr<sw_request, Deleter<sw_request, sw_request_destroy>>;
/** Owns an `sw_rpc`. */
using Rpc = std::unique_ptr<sw_rpc, Deleter<sw_rpc, sw_rpc_destroy>>;
/** Owns an `sw_rpc_future`. */
using RpcFuture = std::unique_ptr<sw_rpc_future, Deleter<sw_rpc_future, sw_rpc_future_destroy>>;
/** Owns an `sw_sampler`. */
using Sampler = std::unique_ptr<sw_sampler, Deleter<sw_sampler, sw_sampler_destroy>>;
/** Owns an `sw_tensor_list`. */
using TensorList = std::unique_ptr<sw_tensor_list, Deleter<sw_tensor_list, sw_tensor_list_destroy>>;

/**
 * Calls a C function whose last parameter receives a new handle, and throws sw::Error if it fails.
 *
 * For example, `sw::make<sw::Comm>(sw_comm_split, comm, color, key)` splits a communicator.
 *
 * @tparam Owner The type that owns the handle.
 * @param create The C function.
 * @param arguments Its arguments, without the last.
 * @return The owner of the new handle.
 */
template <class Owner, class Create, class... Arguments>
Owner make(Create create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  const sw_status status = create(arguments..., &handle);
  Owner owner(handle);  // A failed remote call gives its message too.
  check(status);
  return owner;
}

/**
 * Opens a checkpoint or ordinary weights with `sw_checkpoint_open()`, or throws sw::Error.
 *
 * @param path The checkpoint's folder, or the path of ordinary weights.
 * @return The open checkpoint.
 */
inline Checkpoint open_checkpoint(const char* path) {
  return make<Checkpoint>(sw_checkpoint_open, path);
}

/**
 * Joins the other ranks with `sw_comm_create()`, or throws sw::Error.
 *
 * This call is collective and blocking.
 *
 * @param options The options, or `nullptr` for the defaults.
 * @return The communicator.
 */
inline Comm make_comm(const sw_comm_options* options = nullptr) {
  return make<Comm>(sw_comm_create, options);
}

/**
 * Creates a context for kernels with `sw_context_create()`, or throws sw::Error.
 *
 * @param options The options, or `nullptr` for the defaults.
 * @return The context.
 */
inline Context make_context(const sw_context_options* options = nullptr) {
  return make<Context>(sw_context_create, options);
}

/**
 * Creates an engine with `sw_engine_create()`, or throws sw::Error.
 *
 * This call is collective and blocking.
 *
 * @param comm The ranks that train together.
 * @param params The model's parameters.
 * @param options The options, or `nullptr` for the defaults.
 * @return The engine.
 */
inline Engine make_engine(sw_comm* comm, const std::vector<sw_param>& params,
                          const sw_engine_options* options = nullptr) {
  return make<Engine>(sw_engine_create, comm, params.data(), params.size(), sizeof(sw_param),
                      options);
}

/**
 * Creates a host stream with `sw_stream_create()`, or throws sw::Error.
 *
 * @return The stream.
 */
inline HostStream make_host_stream() { return make<HostStream>(sw_stream_create); }

/**
 * Makes this rank an RPC worker with `sw_rpc_create()`, or throws sw::Error.
 *
 * This call is collective and blocking.
 *
 * @param comm The ranks that become workers.
 * @param functions The functions that this worker serves.
 * @param options The options, or `nullptr` for the defaults.
 * @return The worker.
 */
inline Rpc make_rpc(sw_comm* comm, const std::vector<sw_rpc_function>& functions,
                    const sw_rpc_options* options = nullptr) {
  return make<Rpc>(sw_rpc_create, comm, functions.data(), functions.size(), sizeof(sw_rpc_function),
                   options);
}

/**
 * Creates a sampler with `sw_sampler_create()`, or throws sw::Error.
 *
 * @param samples The size of the data set.
 * @param rank The rank that the sampler is for.
 * @param size The number of ranks.
 * @param options The options, or `nullptr` for the defaults.
 * @return The sampler.
 */
inline Sampler make_sampler(size_t samples, int rank, int size,
                            const sw_sampler_options* options = nullptr) {
  return make<Sampler>(sw_sampler_create, samples, rank, size, options);
}

/**
 * Creates a tensor list with `sw_tensor_list_create()`, or throws sw::Error.
 *
 * @param context The context whose device holds the tensors.
 * @param tensors The tensors, whose memory the caller still owns.
 * @param alignment The multiple of elements at which each tensor starts in a flat buffer. 0 puts
 *     every tensor on a 16-byte boundary.
 * @return The list.
 */
inline TensorList make_tensor_list(sw_context* context, const std::vector<sw_tensor>& tensors,
                                   size_t alignment = 0) {
  return make<TensorList>(sw_tensor_list_create, context, tensors.data(), tensors.size(),
                          sizeof(sw_tensor), alignment);
}

/**
 * Appends to a byte string with `sw_bytes_append()`, or throws sw::Error.
 *
 * @param bytes The byte string.
 * @param more The bytes to copy to its end.
 */
inline void append(sw_bytes* bytes, std::string_view more) {
  check(sw_bytes_append(bytes, more.data(), more.size()));
}

/**
 * Views the contents of a byte string.
 *
 * @param bytes The byte string. `nullptr` counts as empty.
 * @return A view that is valid until `bytes` is appended to or destroyed.
 */
inline std::string_view view(const sw_bytes* bytes) {
  return {static_cast<const char*>(sw_bytes_data(bytes)), sw_bytes_size(bytes)};
}

/**
 * Runs a C++ callable in forked workers with `sw_spawn()`, and waits for them.
 *
 * @param function A callable of the form `int(int local_rank, sw_bytes* result)`. It fails by
 *     returning anything but 0, or by throwing.
 * @param workers The number of workers on this machine.
 * @param options The options, or `nullptr` for the defaults.
 * @param[out] result Receives local rank 0's result or a failed worker's message, which the caller
 *     destroys. This argument may be `nullptr`.
 * @param[out] exit_status Receives a failed worker's exit status. This argument may be `nullptr`.
 * @return The status of `sw_spawn()`. An error is returned, not thrown.
 */
template <class Function>
sw_status spawn(Function function, int workers, const sw_spawn_options* options = nullptr,
                sw_bytes** result = nullptr, int* exit_status = nullptr) {
  const auto call = [](void* context, int local_rank, sw_bytes* bytes) -> int {
    return (*static_cast<Function*>(context))(local_rank, bytes);
  };
  return sw_spawn(call, &function, workers, options, result, exit_status);
}

}  // namespace sw
