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

namespace shardwise::python {

namespace nb = nanobind;
using namespace nb::literals;

[[noreturn]] void fail(sw_status status, const std::string& message);
inline void require(bool condition, const char* complaint) {
  if (!condition) fail(SW_ERROR_ARGUMENT, complaint);
}
// Returns false for SW_PENDING.
bool check(sw_status status);

// While it lives the GIL is released, and the library's waits run Python's signal handlers.
class Waiting {
 public:
  Waiting();
  ~Waiting();
  // Takes the GIL back, and raises what a signal handler has.
  void finish();

 private:
  PyThreadState* thread_ = nullptr;
};

// For sw_set_interrupt.
int is_interrupted();
// Interrupts all waits for as long as it is on.
void set_interrupting(bool on);

// Once any thread has tripped it, it interrupts the blocking calls that are made inside `run`.
struct Breaker {
  void run(const nb::callable& call) const;

  std::atomic<bool> is_tripped = false;
};

template <class Call>
sw_status unchecked(const Call& call) {
  Waiting waiting;
  const sw_status status = call();
  waiting.finish();
  return status;
}

// For a wait where nothing can be raised, as in a destructor.
template <class Call>
void wait_quietly(const Call& call) {
  const nb::error_scope pending;
  try {
    Waiting waiting;
    call();
    waiting.finish();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("closing an object of Shardwise");
  }
}

// Repeats `wait(seconds)`, which has the GIL, so that signals are noticed in between.
template <class Wait>
bool wait_patiently(std::optional<double> timeout, const Wait& wait) {
  constexpr double kSlice = 0.05;
  require(timeout.value_or(0) >= 0, "timeout must be at least 0");
  for (double left = timeout.value_or(INFINITY); !wait(std::min(left, kSlice)); left -= kSlice) {
    if (left <= kSlice) return false;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return true;
}

// What a handle of the library needs for as long as it lives. It is dropped with the GIL.
using Needs = std::shared_ptr<void>;

// Owns a handle, jointly with the arrays that point into its memory.
template <class T>
class Handle {
 public:
  Handle() = default;
  Handle(T* raw, void (*destroy)(T*), Needs needs = {})
      : raw_(raw, [destroy, needs = std::move(needs)](T* handle) {
          wait_quietly([&] { destroy(handle); });
        }) {}

  bool is_open() const { return raw_ != nullptr; }
  const std::shared_ptr<T>& shared() const {
    if (raw_ == nullptr) fail(SW_ERROR_ORDER, "this object has been closed");
    return raw_;
  }

  // Keeps other threads, and signal handlers, from the handle.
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

  // Checks `function(handle, arguments...)`.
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

// The position of `given` among `names`.
int choose(const std::string& given, std::initializer_list<const char*> names, const char* what);

// Refuses text that C would cut short.
const char* c_text(const std::string& text);
inline const char* c_text(const std::optional<std::string>& text) {
  return text ? c_text(*text) : nullptr;
}
// For messages, which may quote paths or be cut inside a character.
nb::str to_text(std::string_view text);
// Takes the bytes over.
nb::bytes to_bytes(sw_bytes* bytes);

}  // namespace shardwise::python
