// shardwise._core. Like the command, it is a client of the C API and of nothing else.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

// A worker's main function. It takes the local rank and the environment, of which os.environ is
// only an earlier copy. It returns the exit status with the pickled result or failure.
using Body = nb::typed<nb::callable, std::pair<int, nb::bytes>(int, std::vector<nb::bytes>)>;

int run_worker(void* context, int local_rank, sw_bytes* result) {
  PyOS_AfterFork_Child();
  nb::list variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.append(nb::bytes(*entry));
  const auto [status, bytes] =
      nb::cast<std::pair<int, nb::bytes>>((*static_cast<Body*>(context))(local_rank, variables));
  return sw_bytes_append(result, bytes.data(), bytes.size()) == SW_OK ? status : 1;
}

// Forks the workers and waits for them. It keeps the GIL, which they inherit, so it is for a
// process with no other threads.
std::tuple<int, nb::str, nb::bytes> spawn(Body body, int workers, int machines, int machine,
                                          const std::optional<std::string>& master,
                                          std::optional<double> timeout, double grace,
                                          int max_restarts, std::optional<int> min_machines) {
  const sw_spawn_options options{
      sizeof options,      machines, machine,      c_text(master),
      timeout.value_or(0), grace,    max_restarts, min_machines.value_or(0)};
  sw_bytes* result = nullptr;
  PyOS_BeforeFork();
  const sw_status status = sw_spawn(run_worker, &body, workers, &options, &result, nullptr);
  PyOS_AfterFork_Parent();
  return {status, to_text(status == SW_OK ? "" : sw_last_error()), to_bytes(result)};
}

void bind_stream(nb::module_& module) {
  nb::class_<Stream> type(module, "Stream", R"(
A queue of work on the host, which a thread of its own runs in order.

A call that is given a stream queues its work and returns. The stream keeps the arrays of that work
alive until it is waited for. On a GPU, calls take the address of a CUDA stream instead.)");
  type.def(nb::init<>());
  type.def("wait", &Stream::wait, "timeout"_a = nb::none(), R"(
Waits for the work that is queued so far, and raises its failure if it has had one.

Args:
    timeout: The most seconds to wait. 0 only polls. By default it waits until the work ends.

Returns:
    Whether the work is done.)");
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // Frameworks keep models, and so engines, until the very end.
  check(sw_set_interrupt([](void* /*context*/) { return is_interrupted(); }, nullptr));

  module.def("version", sw_version);
  module.def(
      "info",
      [] {
        sw_bytes* text = nullptr;
        check(sw_info(&text));
        return to_text(to_bytes(text).c_str());
      },
      R"(
Describes the devices and transports of this machine. It initializes CUDA.

Returns:
    The text that the command `shardwise info` prints.)");
  module.def(
      "job_place",
      [] {
        std::pair<int, int> place;
        check(sw_job_place(&place.first, &place.second));
        return place;
      },
      "This process's rank and the number of ranks, as its launcher says.");
  nb::class_<CancelToken>(module, "CancelToken")
      .def(nb::init<>())
      .def("run", &CancelToken::run, "call"_a)
      .def("cancel", [](CancelToken& self) { self.is_cancelled = true; });
  module.def("spawn", spawn, "body"_a, "workers"_a, "machines"_a, "machine"_a, "master"_a.none(),
             "timeout"_a.none(), "grace"_a, "max_restarts"_a, "min_machines"_a.none());
  module.def("die_with_parent", [] { prctl(PR_SET_PDEATHSIG, SIGKILL); });
  module.def("usable_cores", sw_usable_cores);
  // Turns an exit status of 0 into 1, which an atexit function cannot do by raising.
  module.def("fail_at_exit", [] {
    const auto finish = [](int status, void* /*context*/) {
      std::fflush(nullptr);
      if (status == 0) _exit(1);
    };
    on_exit(finish, nullptr);
  });
  // Python's own os.memfd_create is missing from builds for an old C library, such as conda's.
  module.def("memory_file", [] {
    const int file = memfd_create("shardwise", MFD_CLOEXEC);
    if (file < 0) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw nb::python_error();
    }
    return file;
  });

  bind_stream(module);
  bind_comm(module);
  bind_optimizers(module);
  bind_kernels(module);
  bind_param(module);
  bind_engine(module);
  bind_checkpoint(module);
  bind_sampler(module);
  bind_rpc(module);
}

}  // namespace
}  // namespace shardwise::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares it.
NB_MODULE(_core, module) { shardwise::python::bind(module); }
