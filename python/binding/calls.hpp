// How Python calls the C API: without the GIL, open to Ctrl-C, and with exceptions for statuses.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <shardwise/shardwise.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

namespace shardwise::python {

namespace nb = nanobind;
using namespace nb::literals;

// Raises the exception of shardwise.errors that stands for the status.
[[noreturn]] void fail(sw_status status, const std::string& message);
inline void require(bool condition, const char* complaint) {
  if (!condition) fail(SW_ERROR_ARGUMENT, complaint);
}
// Raises if a call has failed. Returns true for SW_OK, and false for SW_PENDING.
bool check(sw_status status);

// The scope of a call that may block. The GIL is released in it, and Ctrl-C still works:
//
// The library's waits poll is_interrupted(). On the main thread that takes the GIL every 20 ms to
// run Python's signal handlers. If one raises, its exception is kept, and the waits of all threads
// are interrupted until the call has returned and finish() raises the exception.
class BlockingCall {
 public:
  BlockingCall();
  ~BlockingCall();
  // Takes the GIL back, and raises the exception of a signal handler, if one has raised.
  void finish();

 private:
  PyThreadState* thread_ = nullptr;
};

// Whether the calling thread's wait should end. It is the callback of sw_set_interrupt.
int is_interrupted();
// Interrupts the waits of all threads from a call with true until the matching call with false.
void set_interrupting(bool on);

// Interrupts the blocking calls that are made inside `run`, once any thread has cancelled it.
struct CancelToken {
  void run(const nb::callable& call) const;

  std::atomic<bool> is_cancelled = false;
};

// Makes a call without the GIL, and returns its status for the caller to check.
template <class Call>
sw_status unchecked(const Call& call) {
  BlockingCall blocking;
  const sw_status status = call();
  blocking.finish();
  return status;
}

// Makes a call without the GIL where nothing can be raised, as in a destructor.
template <class Call>
void wait_quietly(const Call& call) {
  const nb::error_scope pending;
  try {
    BlockingCall blocking;
    call();
    blocking.finish();
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) return PyErr_SetInterrupt();  // Raised next.
    error.discard_as_unraisable("closing an object of Shardwise");
  }
}

// Repeats a short `wait(seconds)` until it returns true or the timeout passes. Signal handlers run
// in between, so Ctrl-C ends the wait and leaves the work that it waits for unharmed.
template <class Wait>
bool wait_in_slices(std::optional<double> timeout, const Wait& wait) {
  constexpr double kSlice = 0.05;
  require(timeout.value_or(0) >= 0, "timeout must be at least 0");
  for (double left = timeout.value_or(INFINITY); !wait(std::min(left, kSlice)); left -= kSlice) {
    if (left <= kSlice) return false;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return true;
}

// Python objects that must outlive a handle of the library. They are dropped with the GIL held.
using KeepAlive = std::shared_ptr<void>;

// Owns a handle, jointly with the arrays that point into its memory.
template <class T>
class Handle {
 public:
  Handle() = default;
  Handle(T* raw, void (*destroy)(T*), KeepAlive keep_alive = {})
      : raw_(raw, [destroy, keep_alive = std::move(keep_alive)](T* handle) {
          wait_quietly([&] { destroy(handle); });
        }) {}

  bool is_open() const { return raw_ != nullptr; }
  const std::shared_ptr<T>& shared() const {
    if (raw_ == nullptr) fail(SW_ERROR_ORDER, "this object has been closed");
    return raw_;
  }

  // Reserves the handle for one call: another thread or a signal handler gets an error meanwhile.
  class Use {
   public:
    explicit Use(Handle& handle) : handle_(handle), raw_(handle.shared()) {
      if (handle.is_busy_) fail(SW_ERROR_ORDER, "this object is in use by another call");
      handle.is_busy_ = true;
    }
    Use(const Use&) = delete;
    ~Use() { handle_.is_busy_ = false; }
    T* get() const { return raw_.get(); }

   private:
    Handle& handle_;
    std::shared_ptr<T> raw_;
  };

  // Calls `function(handle, arguments...)` without the GIL, and checks its status.
  template <class Function, class... Arguments>
  bool call(const Function& function, Arguments... arguments) {
    const Use use(*this);
    return check(unchecked([&] { return function(use.get(), arguments...); }));
  }

  void close() { std::exchange(raw_, nullptr); }

 private:
  std::shared_ptr<T> raw_;
  bool is_busy_ = false;
};

// A method that only passes its arguments to a function of the C API.
template <auto kFunction, class Self, class... Arguments>
void forwarding(Self& self, Arguments... arguments) {
  self.call(kFunction, arguments...);
}

// Gives a class `close` and `with`.
template <class Class>
nb::class_<Class>& closable(nb::class_<Class>& type, const char* doc) {
  return type
      .def(
          "close", [](Class& self) { self.close(); }, doc)
      .def(
          "__enter__", [](Class& self) -> Class& { return self; }, nb::rv_policy::reference)
      .def("__exit__", [](Class& self, const nb::args&) { self.close(); });
}

// Returns "Class(field=value, ...)" with these attributes of an object. A long list is cut short.
nb::str format_fields(nb::handle object, const std::vector<const char*>& fields);

// Gives a class a `repr` that shows these attributes.
template <class Class>
void def_repr(nb::class_<Class>& type, std::vector<const char*> fields) {
  type.def("__repr__", [fields = std::move(fields)](nb::pointer_and_handle<Class> self) {
    return format_fields(self.h, fields);
  });
}

// Returns the position of `given` among `names`, or raises an error about the argument `what`.
int choose(const std::string& given, std::initializer_list<const char*> names, const char* what);

// Returns the text for C, or raises if a NUL character would cut it short.
const char* c_text(const std::string& text);
inline const char* c_text(const std::optional<std::string>& text) {
  return text ? c_text(*text) : nullptr;
}
// Decodes a message, and escapes what is not UTF-8: it may quote a path, or be cut in a character.
nb::str to_text(std::string_view text);
// Copies the bytes to Python, and destroys them.
nb::bytes to_bytes(sw_bytes* bytes);

}  // namespace shardwise::python
