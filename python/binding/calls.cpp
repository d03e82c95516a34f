#include "python/binding/calls.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>

namespace shardwise::python {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<int> interrupters = 0;

// What a thread in a BlockingCall knows of signals. Only Python's main thread ever gets any.
struct Signals {
  int depth = 0;
  Clock::time_point next_check;
  // A signal handler's exception. It is a raw pointer because an owner would be destroyed without
  // the GIL when the thread ends.
  nb::python_error* raised = nullptr;
};
thread_local Signals signals;
thread_local const CancelToken* cancel_token = nullptr;

// Takes the GIL back. At its exit Python ends a daemon thread that asks for the GIL, by an
// unwinding that C++ frames do not survive. Such a thread sleeps here for good instead.
void take_gil(PyThreadState* thread) {
  struct SleepIfUnwound {
    bool is_unwinding = true;
    ~SleepIfUnwound() {
      if (!is_unwinding) return;
      for (;;) pause();
    }
  } guard;
  PyEval_RestoreThread(thread);
  guard.is_unwinding = false;
}

void handle_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  signals.raised = std::make_unique<nb::python_error>().release();
  set_interrupting(true);  // This thread may be waiting for one of the library's.
}

}  // namespace

BlockingCall::BlockingCall() : thread_(PyEval_SaveThread()) { ++signals.depth; }

BlockingCall::~BlockingCall() {
  if (thread_ == nullptr) return;
  --signals.depth;
  take_gil(thread_);
}

void BlockingCall::finish() {
  --signals.depth;
  take_gil(std::exchange(thread_, nullptr));
  const std::unique_ptr<nb::python_error> raised(std::exchange(signals.raised, nullptr));
  if (raised == nullptr) return;
  set_interrupting(false);
  raised->restore();
  throw nb::python_error();
}

void CancelToken::run(const nb::callable& call) const {
  struct Scope {
    const CancelToken* outer;
    ~Scope() { cancel_token = outer; }
  } const scope{std::exchange(cancel_token, this)};
  call();
}

void set_interrupting(bool on) { interrupters += on ? 1 : -1; }

int is_interrupted() {
  if (signals.depth > 0 && signals.raised == nullptr && Clock::now() >= signals.next_check) {
    signals.next_check = Clock::now() + std::chrono::milliseconds(20);
    if (gettid() == getpid()) handle_signals();
  }
  return interrupters > 0 || (cancel_token != nullptr && cancel_token->is_cancelled) ? 1 : 0;
}

void fail(sw_status status, const std::string& message) {
  const nb::object type = nb::module_::import_("shardwise.errors")
                              .attr("_BY_STATUS")[nb::int_(static_cast<int>(status))];
  PyErr_SetObject(type.ptr(), to_text(message).ptr());
  throw nb::python_error();
}

bool check(sw_status status) {
  if (status != SW_OK && status != SW_PENDING) fail(status, sw_last_error());
  return status == SW_OK;
}

nb::str format_fields(nb::handle object, const std::vector<const char*>& fields) {
  const nb::object shorten = nb::module_::import_("reprlib").attr("repr");
  nb::list items;
  for (const char* field : fields) {
    const nb::object value = object.attr(field);
    const nb::object text = nb::isinstance<nb::list>(value) ? shorten(value) : nb::repr(value);
    items.append(nb::str("{}={}").format(field, text));
  }
  return nb::str("{}({})").format(object.type().attr("__name__"),
                                  nb::str(", ").attr("join")(items));
}

int choose(const std::string& given, std::initializer_list<const char*> names, const char* what) {
  std::string known;
  int position = 0;
  for (const char* name : names) {
    if (given == name) return position;
    known.append(position++ > 0 ? ", " : "").append(name);
  }
  fail(SW_ERROR_ARGUMENT, what + (" is \"" + given + "\", but must be one of " + known));
}

const char* c_text(const std::string& text) {
  require(text.find('\0') == std::string::npos, "names and paths cannot have a NUL character");
  return text.c_str();
}

nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace"));
}

nb::bytes to_bytes(sw_bytes* bytes) {
  const std::unique_ptr<sw_bytes, void (*)(sw_bytes*)> owner(bytes, sw_bytes_destroy);
  return nb::bytes(sw_bytes_data(bytes), sw_bytes_size(bytes));
}

}  // namespace shardwise::python
