// The C API for errors, bytes, interrupts and host streams.
#include <list>

#include "api/bytes.hpp"
#include "core/host/cores.hpp"
#include "core/host/host_stream.hpp"
#include "core/interruption.hpp"
#include "launch/report.hpp"

namespace shardwise {
namespace {

// The text of sw_last_error. Its size is fixed, so that reporting an error allocates nothing.
thread_local std::array<char, 2048> last_error;

void set_last_error(std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
}

}  // namespace

sw_status report_current_exception() noexcept {
  try {
    const Error error = as_error(std::current_exception());
    set_last_error(error.what());
    if (error.status() == Status::kPeer) launch::tell_supervisor(launch::Report::kLostPeer);
    return static_cast<sw_status>(error.status());
  } catch (...) {
    set_last_error("out of memory");
    return SW_ERROR_MEMORY;
  }
}

}  // namespace shardwise

using namespace shardwise;

const char* sw_last_error(void) { return last_error.data(); }

const char* sw_version(void) { return SHARDWISE_VERSION; }

int sw_usable_cores(void) {
  int cores = 1;
  guarded([&] { cores = usable_cores(); });
  return cores;
}

sw_status sw_bytes_append(sw_bytes* bytes, const void* data, size_t size) {
  return guarded([&] { deref(bytes, "bytes").value += to_view(data, size); });
}

const void* sw_bytes_data(const sw_bytes* bytes) {
  return bytes != nullptr ? bytes->value.c_str() : "";
}

size_t sw_bytes_size(const sw_bytes* bytes) { return bytes != nullptr ? bytes->value.size() : 0; }

void sw_bytes_destroy(sw_bytes* bytes) { delete bytes; }

sw_status sw_set_interrupt(int (*is_interrupted)(void*), void* context) {
  return guarded([&] {
    // No check is ever freed, since another thread may be reading it, even during exit.
    static std::mutex mutex;
    static auto* all = new std::list<InterruptCheck>;
    const std::lock_guard lock(mutex);
    interrupt_check = is_interrupted == nullptr
                          ? nullptr
                          : &all->emplace_back(InterruptCheck{is_interrupted, context});
  });
}

sw_status sw_stream_create(sw_stream* stream) {
  return guarded([&] {
    sw_stream& result = cleared(stream, "stream");
    result = new HostStream;
  });
}

void sw_stream_destroy(sw_stream stream) {
  if (stream == nullptr) return;
  guarded([&] {
    HostStream::from({stream}).check_not_own_thread();
    delete static_cast<HostStream*>(stream);
  });
}

sw_status sw_stream_enqueue(void (*function)(void*), void* context, sw_stream stream) {
  return guarded([&] {
    require(function != nullptr, "function is NULL");
    submit({stream}, [=] { function(context); });
  });
}

sw_status sw_stream_wait(sw_stream stream, double seconds) {
  bool done = true;
  const sw_status status = guarded([&] {
    require(seconds >= 0, "seconds must be at least 0, but is ", seconds);
    if (stream != nullptr) done = HostStream::from({stream}).wait(seconds);
  });
  return done ? status : SW_PENDING;
}
