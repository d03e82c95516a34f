// Python objects as a communicator's store and transport, and as an engine's allocator.
#include <atomic>
#include <cstring>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

// Runs a store's or an allocator's callback with the GIL. If it raises, the exception is kept for
// the call into the library that then fails.
template <class Table, class Body>
sw_status with_target(void* context, const Body& body) noexcept {
  const nb::gil_scoped_acquire gil;
  auto& callbacks = *static_cast<Callbacks<Table>*>(context);
  try {
    return body(callbacks.target);
  } catch (...) {
    if (!callbacks.raised) callbacks.raised = std::current_exception();
    return SW_ERROR_SYSTEM;
  }
}

// Whether a transport's exception means that the other rank is gone. The library then names that
// rank, which says more than the exception would.
bool is_lost_peer(const nb::python_error& error) {
  return error.matches(PyExc_ConnectionError) ||
         error.matches(nb::module_::import_("shardwise.errors").attr("PeerError"));
}

// Runs a transport's callback with the GIL. That may be on any thread, and the library reports only
// the status, so an exception is printed here.
template <class Body>
sw_status with_transport(void* context, const Body& body) noexcept {
  const nb::gil_scoped_acquire gil;
  const nb::object& target = static_cast<Callbacks<sw_transport>*>(context)->target;
  try {
    return body(target);
  } catch (nb::python_error& error) {
    if (is_lost_peer(error)) return SW_ERROR_PEER;
    error.discard_as_unraisable(target);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
    PyErr_WriteUnraisable(target.ptr());
  }
  return SW_ERROR_SYSTEM;
}

sw_status set(void* context, const char* key, const void* value, size_t bytes) {
  return with_target<sw_store>(context, [&](const nb::object& store) {
    store.attr("set")(key, nb::bytes(value, bytes));
    return SW_OK;
  });
}

sw_status get(void* context, const char* key, void* value, size_t bytes) {
  return with_target<sw_store>(context, [&](const nb::object& store) {
    const nb::object found = store.attr("get")(key);
    if (found.is_none()) return SW_PENDING;
    require(nb::isinstance<nb::bytes>(found), "the store's get must return bytes or None");
    const auto stored = nb::borrow<nb::bytes>(found);
    require(stored.size() == bytes, "the store's value has another size than was set");
    std::memcpy(value, stored.data(), bytes);
    return SW_OK;
  });
}

// A message's status. It is atomic so that the library can poll it without taking the GIL.
using Request = std::shared_ptr<std::atomic<sw_status>>;

sw_status start(void* context, const char* method, void* data, size_t bytes, int peer, int tag,
                void** request) {
  return with_transport(context, [&](const nb::object& transport) {
    const Request status = std::make_shared<std::atomic<sw_status>>(SW_PENDING);
    const nb::object future = transport.attr(method)(view(data, {bytes}, SW_U8, {}, {}), peer, tag);
    future.attr("add_done_callback")(nb::cpp_function([status](nb::handle done) {
      try {
        done.attr("result")();
        *status = SW_OK;
      } catch (const nb::python_error& error) {
        const bool is_lost = is_lost_peer(error);
        *status = is_lost ? SW_ERROR_PEER : SW_ERROR_SYSTEM;
        if (!is_lost) throw;
      }
    }));
    *request = new Request(status);
    return SW_OK;
  });
}

sw_status send(void* context, const void* data, size_t bytes, int to, int tag, void** request) {
  return start(context, "send", const_cast<void*>(data), bytes, to, tag, request);
}

sw_status receive(void* context, void* data, size_t bytes, int from, int tag, void** request) {
  return start(context, "receive", data, bytes, from, tag, request);
}

sw_status test(void* /*context*/, void* request) {
  const sw_status status = **static_cast<Request*>(request);
  if (status == SW_OK) delete static_cast<Request*>(request);
  return status;
}

std::optional<size_t> to_unit(size_t unit) {
  return unit == SW_NO_UNIT ? std::nullopt : std::optional(unit);
}

sw_status allocate_memory(void* context, size_t bytes, size_t unit, sw_stream /*stream*/,
                          void** data) {
  return with_target<sw_allocator>(context, [&](const nb::object& allocator) {
    const auto address = nb::cast<uintptr_t>(allocator.attr("allocate")(bytes, to_unit(unit)));
    *data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    return SW_OK;
  });
}

// Calls a method of an allocator that has no way to fail. An engine may outlive the interpreter,
// and then nothing is called.
template <class... Arguments>
void notify(void* context, const char* method, Arguments... arguments) noexcept {
  if (Py_IsInitialized() == 0) return;
  const nb::gil_scoped_acquire gil;
  const nb::object& allocator = static_cast<Callbacks<sw_allocator>*>(context)->target;
  try {
    allocator.attr(method)(arguments...);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(allocator);
  }
}

void release_memory(void* context, void* data, size_t unit, sw_stream /*stream*/) {
  notify(context, "release", reinterpret_cast<uintptr_t>(data), to_unit(unit));
}

void trim_memory(void* context) { notify(context, "trim"); }

template <class Table>
std::shared_ptr<Callbacks<Table>> with_context(const Table& table, const nb::object& target) {
  auto callbacks = std::make_shared<Callbacks<Table>>(Callbacks<Table>{table, target, {}});
  callbacks->table.context = callbacks.get();
  return callbacks;
}

}  // namespace

std::shared_ptr<Callbacks<sw_store>> wrap(const StoreObject& store) {
  return with_context(sw_store{sizeof(sw_store), nullptr, set, get}, store);
}

std::shared_ptr<Callbacks<sw_transport>> wrap(const TransportObject& transport) {
  return with_context(sw_transport{sizeof(sw_transport), nullptr, send, receive, test, 0, 0},
                      transport);
}

std::shared_ptr<Callbacks<sw_allocator>> wrap(const AllocatorObject& allocator) {
  return with_context(
      sw_allocator{sizeof(sw_allocator), nullptr, allocate_memory, release_memory, trim_memory},
      allocator);
}

}  // namespace shardwise::python
