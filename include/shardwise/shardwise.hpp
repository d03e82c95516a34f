// Owners for the C API's handles, and its statuses as exceptions. Needs C++17.
#pragma once

#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "shardwise/shardwise.h"

namespace sw {

class Error : public std::runtime_error {
 public:
  explicit Error(sw_status status) : std::runtime_error(sw_last_error()), status_(status) {}
  sw_status status() const { return status_; }

 private:
  sw_status status_;
};

/// Throws if `status` is an error, which `SW_PENDING` is not.
inline sw_status check(sw_status status) {
  if (status != SW_OK && status != SW_PENDING) throw Error(status);
  return status;
}

template <class T, void (*Destroy)(T*)>
struct Deleter {
  void operator()(T* handle) const { Destroy(handle); }
};

using Bytes = std::unique_ptr<sw_bytes, Deleter<sw_bytes, sw_bytes_destroy>>;
using Checkpoint = std::unique_ptr<sw_checkpoint, Deleter<sw_checkpoint, sw_checkpoint_destroy>>;
using Comm = std::unique_ptr<sw_comm, Deleter<sw_comm, sw_comm_destroy>>;
using Context = std::unique_ptr<sw_context, Deleter<sw_context, sw_context_destroy>>;
using Engine = std::unique_ptr<sw_engine, Deleter<sw_engine, sw_engine_destroy>>;
using HostStream = std::unique_ptr<void, Deleter<void, sw_stream_destroy>>;
using Request = std::unique_ptr<sw_request, Deleter<sw_request, sw_request_destroy>>;
using Rpc = std::unique_ptr<sw_rpc, Deleter<sw_rpc, sw_rpc_destroy>>;
using RpcFuture = std::unique_ptr<sw_rpc_future, Deleter<sw_rpc_future, sw_rpc_future_destroy>>;
using Sampler = std::unique_ptr<sw_sampler, Deleter<sw_sampler, sw_sampler_destroy>>;
using TensorList = std::unique_ptr<sw_tensor_list, Deleter<sw_tensor_list, sw_tensor_list_destroy>>;

/// Calls a C function whose last parameter receives a new handle, and returns that handle's owner.
template <class Owner, class Create, class... Arguments>
Owner make(Create create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  const sw_status status = create(arguments..., &handle);
  Owner owner(handle);  // A failed remote call gives its message too.
  check(status);
  return owner;
}

inline Checkpoint open_checkpoint(const char* path) {
  return make<Checkpoint>(sw_checkpoint_open, path);
}

inline Comm make_comm(const sw_comm_options* options = nullptr) {
  return make<Comm>(sw_comm_create, options);
}

inline Context make_context(const sw_context_options* options = nullptr) {
  return make<Context>(sw_context_create, options);
}

inline Engine make_engine(sw_comm* comm, const std::vector<sw_param>& params,
                          const sw_engine_options* options = nullptr) {
  return make<Engine>(sw_engine_create, comm, params.data(), params.size(), sizeof(sw_param),
                      options);
}

inline HostStream make_host_stream() { return make<HostStream>(sw_stream_create); }

inline Rpc make_rpc(sw_comm* comm, const std::vector<sw_rpc_function>& functions,
                    const sw_rpc_options* options = nullptr) {
  return make<Rpc>(sw_rpc_create, comm, functions.data(), functions.size(), sizeof(sw_rpc_function),
                   options);
}

inline Sampler make_sampler(size_t samples, int rank, int size,
                            const sw_sampler_options* options = nullptr) {
  return make<Sampler>(sw_sampler_create, samples, rank, size, options);
}

inline TensorList make_tensor_list(sw_context* context, const std::vector<sw_tensor>& tensors,
                                   size_t alignment = 0) {
  return make<TensorList>(sw_tensor_list_create, context, tensors.data(), tensors.size(),
                          sizeof(sw_tensor), alignment);
}

inline void append(sw_bytes* bytes, std::string_view more) {
  check(sw_bytes_append(bytes, more.data(), more.size()));
}

inline std::string_view view(const sw_bytes* bytes) {
  return {static_cast<const char*>(sw_bytes_data(bytes)), sw_bytes_size(bytes)};
}

/// `sw_spawn` of `int function(int local_rank, sw_bytes* result)`, which may throw to fail.
template <class Function>
sw_status spawn(Function function, int workers, const sw_spawn_options* options = nullptr,
                sw_bytes** result = nullptr, int* exit_status = nullptr) {
  const auto call = [](void* context, int local_rank, sw_bytes* bytes) -> int {
    return (*static_cast<Function*>(context))(local_rank, bytes);
  };
  return sw_spawn(call, &function, workers, options, result, exit_status);
}

}  // namespace sw
