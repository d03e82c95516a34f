// Remote calls on bytes. shardwise.Rpc adds Python's arguments, results and exceptions to them.
#include <nanobind/stl/map.h>

#include <thread>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

// A served function. It takes the caller's name and the request, and returns the reply.
using Handler = nb::typed<nb::callable, nb::bytes(nb::str, nb::bytes)>;
using Timeout = std::optional<double>;

struct WorkerContext {
  KeepAlive transport;
  std::map<std::string, Handler> handlers;
};

struct Worker : Handle<sw_rpc> {
  // Calls `function(worker, arguments...)`. Any number of threads may do so at once.
  template <class Function, class... Arguments>
  sw_status call_shared(Function function, Arguments... arguments) {
    const std::shared_ptr<sw_rpc> raw = shared();
    return unchecked([&] { return function(raw.get(), arguments...); });
  }

  // Waits until no other call has the handle, and destroys it. If a handler's thread were its last
  // owner, the destruction would wait for that very thread.
  void close() {
    if (!is_open()) return;
    const std::shared_ptr<sw_rpc> last = shared();
    Handle::close();
    const nb::gil_scoped_release released;
    while (last.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
};

struct Call : Handle<sw_rpc_future> {};

int serve(void* context, const sw_rpc_request* request, sw_bytes* reply) {
  const nb::gil_scoped_acquire gil;
  try {
    const auto result = nb::cast<nb::bytes>((*static_cast<Handler*>(context))(
        to_text(request->caller), nb::bytes(request->data, request->bytes)));
    return sw_bytes_append(reply, result.data(), result.size());
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    sw_bytes_append(reply, message.data(), message.size());
    return 1;
  }
}

void create_worker(Worker* self, Communicator& comm, std::map<std::string, Handler> handlers,
                   const std::optional<std::string>& name, int threads, double timeout,
                   int64_t port) {
  const auto context =
      std::make_shared<WorkerContext>(WorkerContext{comm.holdings->transport, std::move(handlers)});
  std::vector<sw_rpc_function> table;
  for (auto& [key, handler] : context->handlers) table.push_back({c_text(key), serve, &handler});
  const sw_rpc_options options{sizeof options, c_text(name), threads, timeout, port};
  sw_rpc* raw = nullptr;
  Handle<sw_rpc> handle;
  try {
    comm.call(sw_rpc_create, table.data(), table.size(), sizeof(sw_rpc_function), &options, &raw);
  } catch (const nb::python_error&) {
    handle = {raw, sw_rpc_destroy, context};  // A signal may have come just as it succeeded.
    throw;
  }
  new (self) Worker{{raw, sw_rpc_destroy, context}};
}

nb::bytes reply_of(sw_status status, sw_bytes* reply) {
  nb::bytes bytes = to_bytes(reply);
  check(status);
  return bytes;
}

nb::bytes call(Worker& self, const std::string& worker, const std::string& function,
               const nb::bytes& data, Timeout timeout) {
  sw_bytes* reply = nullptr;
  const sw_status status = self.call_shared(sw_rpc_call, c_text(worker), c_text(function),
                                            data.data(), data.size(), timeout.value_or(0), &reply);
  return reply_of(status, reply);
}

Call start_call(Worker& self, const std::string& worker, const std::string& function,
                const nb::bytes& data, Timeout timeout) {
  sw_rpc_future* raw = nullptr;
  check(self.call_shared(sw_rpc_start, c_text(worker), c_text(function), data.data(), data.size(),
                         timeout.value_or(0), &raw));
  return {{raw, sw_rpc_future_destroy}};
}

std::optional<nb::bytes> wait(Call& self, Timeout timeout) {
  const Call::Use use(self);
  sw_bytes* reply = nullptr;
  sw_status status = SW_PENDING;
  const bool is_done = wait_in_slices(timeout, [&](double seconds) {
    status = unchecked([&] { return sw_rpc_wait(use.get(), seconds, &reply); });
    return status != SW_PENDING;
  });
  return is_done ? std::optional(reply_of(status, reply)) : std::nullopt;
}

void barrier(Worker& self, const std::string& name,
             const std::optional<std::vector<std::string>>& workers, Timeout timeout) {
  require(!workers || !workers->empty(), "workers is empty");
  std::vector<const char*> names;
  for (size_t i = 0; workers && i < workers->size(); ++i) names.push_back(c_text((*workers)[i]));
  check(self.call_shared(sw_rpc_barrier, c_text(name), workers ? names.data() : nullptr,
                         names.size(), timeout.value_or(0)));
}

std::vector<std::string> names_of(const Worker& self) {
  std::vector<std::string> names;
  while (const char* name =
             sw_rpc_worker_name(self.shared().get(), static_cast<int>(names.size()))) {
    names.emplace_back(name);
  }
  return names;
}

}  // namespace

void bind_rpc(nb::module_& module) {
  const auto timeout = "timeout"_a.none();
  nb::class_<Call>(module, "RpcCall").def("wait", wait, timeout);
  nb::class_<Worker>(module, "RpcWorker")
      .def("__init__", create_worker, "comm"_a, "handlers"_a, "name"_a.none(), "threads"_a,
           "timeout"_a, "port"_a)
      .def_prop_ro("names", names_of)
      .def("call", call, "worker"_a, "function"_a, "data"_a, timeout)
      .def("start", start_call, "worker"_a, "function"_a, "data"_a, timeout)
      .def("barrier", barrier, "name"_a, "workers"_a.none(), timeout)
      .def(
          "shutdown",
          [](Worker& self, Timeout seconds) {
            check(self.call_shared(sw_rpc_shutdown, seconds.value_or(0)));
          },
          timeout)
      .def("close", &Worker::close);
}

}  // namespace shardwise::python
