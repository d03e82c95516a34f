// The C API of RPC (shardwise/rpc.h).
#include "api/bytes.hpp"
#include "api/handles.hpp"
#include "core/environment.hpp"
#include "core/host/cores.hpp"
#include "rpc/worker.hpp"

using namespace shardwise;

struct sw_rpc : rpc::Worker {};

struct sw_rpc_future {
  std::shared_ptr<rpc::Future> future;
};

namespace {

constexpr int kMaxPort = 65535;

std::string to_short_name(const char* name, const char* what) {
  return to_name(name, what, rpc::kMaxNameBytes);
}

rpc::Settings to_settings(const sw_rpc_options* options, int rank) {
  constexpr sw_rpc_options kDefaults = SW_RPC_OPTIONS_INIT;
  sw_rpc_options o = with_defaults(options, kDefaults, "options");
  if (o.threads == 0) o.threads = kDefaults.threads;
  if (o.timeout == 0) o.timeout = kDefaults.timeout;
  require(o.threads >= 1 && o.threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", but is ", o.threads);
  require(o.timeout > 0, "timeout must be above 0, but is ", o.timeout);
  require(o.port >= -1 && o.port <= kMaxPort, "port must be from -1 to ", kMaxPort, ", but is ",
          o.port);
  rpc::Settings settings{.threads = static_cast<int>(o.threads), .timeout = o.timeout};
  if (o.port > 0) settings.port = static_cast<int>(o.port);
  if (o.port == 0 && rank == 0) settings.port = env_integer("RPC_MASTER_PORT", 1, kMaxPort);
  settings.name = o.name != nullptr ? to_short_name(o.name, "name") : cat("worker", rank);
  return settings;
}

rpc::Handler to_handler(const sw_rpc_function& function, sw_rpc* rpc) {
  require(function.handler != nullptr, "handler is NULL");
  return [function, rpc](int caller, std::string_view data, std::string& reply) {
    const sw_rpc_request request{sizeof request, rpc, rpc->names()[caller].c_str(), data.data(),
                                 data.size()};
    return filling(reply, [&](sw_bytes* bytes) {
             return function.handler(function.context, &request, bytes);
           }) == 0;
  };
}

std::shared_ptr<rpc::Future> start(sw_rpc* rpc, const char* worker, const char* function,
                                   const void* data, size_t bytes, double timeout) {
  const int callee = deref(rpc, "rpc").rank_of(to_short_name(worker, "worker"));
  return rpc->call(callee, to_short_name(function, "function"), to_view(data, bytes), timeout);
}

// Waits up to `seconds` for a call. Returns whether it has ended, or throws its error.
bool finish(rpc::Future& future, double seconds, BytesResult& reply) {
  std::optional<rpc::Future::Outcome> outcome = future.take(seconds);
  if (!outcome) return false;
  const std::optional<Error>& error = outcome->error;
  if (!error || error->status() == Status::kWorker) reply.hand_over(std::move(outcome->bytes));
  if (error) throw Error(*error);
  return true;
}

}  // namespace

sw_status sw_rpc_create(sw_comm* comm, const sw_rpc_function* functions, size_t count,
                        size_t stride, const sw_rpc_options* options, sw_rpc** rpc) {
  return guarded([&] {
    sw_rpc*& result = cleared(rpc, "rpc");
    auto worker = std::make_unique<sw_rpc>();
    worker->open(deref(comm, "comm"), [&] {
      rpc::Settings settings = to_settings(options, comm->rank());
      read_array(functions, count, stride, "functions", [&](const sw_rpc_function& function) {
        const std::string name(to_short_name(function.name, "name"));
        require(settings.handlers.emplace(name, to_handler(function, worker.get())).second, "\"",
                name, "\" is the name of an earlier one");
        return true;
      });
      return settings;
    });
    result = worker.release();
  });
}

sw_status sw_rpc_shutdown(sw_rpc* rpc, double timeout) {
  return guarded([&] { deref(rpc, "rpc").shut_down(timeout); });
}

void sw_rpc_destroy(sw_rpc* rpc) {
  if (rpc == nullptr || rpc->is_inherited()) return;
  guarded([&] {
    if (rpc->is_in_handler()) fail(Status::kOrder, "a handler cannot destroy its worker");
    delete rpc;
  });
}

const char* sw_rpc_worker_name(const sw_rpc* rpc, int rank) {
  const bool exists = rpc != nullptr && rank >= 0 && rank < std::ssize(rpc->names());
  return exists ? rpc->names()[rank].c_str() : nullptr;
}

sw_status sw_rpc_call(sw_rpc* rpc, const char* worker, const char* function, const void* data,
                      size_t bytes, double timeout, sw_bytes** reply) {
  return guarded([&] {
    BytesResult result(reply, "reply");
    const rpc::HandlerPool::Waiting waiting;  // First, so that a call past its limit is never made.
    const auto call = start(rpc, worker, function, data, bytes, timeout);
    wait_in_slices(
        Deadline(HUGE_VAL), [&](double seconds) { return finish(*call, seconds, result); },
        [] { fail_if_interrupted("in a call"); });
  });
}

sw_status sw_rpc_start(sw_rpc* rpc, const char* worker, const char* function, const void* data,
                       size_t bytes, double timeout, sw_rpc_future** future) {
  return guarded([&] {
    sw_rpc_future*& result = cleared(future, "future");
    result = new sw_rpc_future{start(rpc, worker, function, data, bytes, timeout)};
  });
}

sw_status sw_rpc_wait(sw_rpc_future* future, double seconds, sw_bytes** reply) {
  bool done = true;
  const sw_status status = guarded([&] {
    BytesResult result(reply, "reply");
    require(seconds >= 0, "seconds must be at least 0, but is ", seconds);
    rpc::Future& call = *deref(future, "future").future;
    if (finish(call, 0, result)) return;
    done = seconds > 0;
    if (!done) return;
    const rpc::HandlerPool::Waiting waiting;
    done = finish(call, seconds, result);
  });
  return done ? status : SW_PENDING;
}

void sw_rpc_future_destroy(sw_rpc_future* future) { delete future; }

sw_status sw_rpc_barrier(sw_rpc* rpc, const char* name, const char* const* workers, size_t count,
                         double timeout) {
  return guarded([&] {
    rpc::Worker& worker = deref(rpc, "rpc");
    const auto to_rank = [&](const char* other) {
      return worker.rank_of(to_short_name(other, "it"));
    };
    worker.barrier(name != nullptr ? to_short_name(name, "name") : "",
                   workers != nullptr
                       ? read_array(workers, count, sizeof *workers, "workers", to_rank)
                       : all_ranks(static_cast<int>(worker.names().size())),
                   timeout);
  });
}
