// A wire over MPI, built as one module for each family of MPI.
//
// Every call but MPI_Init_thread returns at once, so every wait can be given up. MPI only moves
// bytes, a few MiB at a time: its lack of 16-bit floats, its 32-bit counts and its order of
// summation never matter.
#include <mpi.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "comm/wire.hpp"
#include "core/error.hpp"
#include "core/timeouts.hpp"

namespace shardwise::mpi {
namespace {

// Held during every call to MPI, so that MPI_THREAD_SERIALIZED is enough. It guards the rest too.
std::mutex mpi_mutex;
bool is_finalizing = false;
bool has_abandoned = false;
int live_wires = 0;
// The MPI communicators of destroyed wires. A message that a peer has abandoned would reach
// whichever communicator got the same context next. So these are freed only when the same ranks
// make another wire, and find that none of them has abandoned a message.
std::vector<MPI_Comm>& retired = *new std::vector<MPI_Comm>;  // Outlives static wires.
bool (*before_finalize)(bool) = nullptr;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail(Status::kSystem, "MPI reports: ", text.data());
}

std::unique_lock<std::mutex> lock_mpi() {
  std::unique_lock lock(mpi_mutex);
  if (is_finalizing) fail(Status::kOrder, "MPI has been finalized");
  return lock;
}

// Finalizes an MPI that the library has initialized. That waits for all ranks, so a rank that has
// failed exits without it, and mpirun then ends the others.
void finalize_at_exit(int status, void* process) {
  if (status != 0 || reinterpret_cast<intptr_t>(process) != getpid()) return;
  std::unique_lock lock(mpi_mutex);
  if (is_finalizing || has_abandoned) return;
  lock.unlock();
  if (before_finalize(false)) MPI_Finalize();
}

// Runs at the start of MPI_Finalize, whoever calls that, as the destructor of an attribute.
int on_finalize(MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*state*/) {
  before_finalize(true);
  const std::lock_guard lock(mpi_mutex);
  is_finalizing = true;
  return MPI_SUCCESS;
}

void initialize(const MpiRequest& request) {
  int flag = 0;
  MPI_Finalized(&flag);
  if (flag != 0) fail(Status::kOrder, "MPI has been finalized");
  MPI_Initialized(&flag);
  if (flag == 0) {
    if (request.comm) fail(Status::kOrder, "mpi_comm is given, but MPI has not been initialized");
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &flag));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only a number in transit.
    on_exit(finalize_at_exit, reinterpret_cast<void*>(intptr_t{getpid()}));
  }
  if (before_finalize != nullptr) return;
  before_finalize = request.before_finalize;
  int key = 0;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr));
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr));
}

void make_progress() {
  const std::lock_guard lock(mpi_mutex);
  int found = 0;
  if (is_finalizing || live_wires == 0) return;
  MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

bool is_done(MPI_Request& request) {
  const auto lock = lock_mpi();
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

// Waits for the nonblocking collective that `begin` starts, and returns its result.
template <class Result, class Begin>
Result run_collective(double timeout, const Begin& begin) {
  auto result = std::make_unique<Result>();
  MPI_Request request = MPI_REQUEST_NULL;
  std::unique_lock lock = lock_mpi();
  check(begin(result.get(), &request));
  lock.unlock();
  for (const Stopwatch waited; !is_done(request); Wire::back_off(waited.seconds())) {
    if (waited.seconds() < timeout) continue;
    lock = lock_mpi();
    has_abandoned = true;
    static_cast<void>(result.release());  // MPI may still write it.
    fail(Status::kTimeout, "some rank of the MPI communicator did not call sw_comm_create within ",
         timeout, " s. If it is only slow, raise ", name_timeout(timeout), ".");
  }
  return *result;
}

// Frees the retired communicators that have the same ranks as `comm`.
void free_retired_like(MPI_Comm comm) {
  std::erase_if(retired, [comm](MPI_Comm old) {
    int likeness = MPI_UNEQUAL;
    MPI_Comm_compare(old, comm, &likeness);
    if (likeness != MPI_UNEQUAL) MPI_Comm_free(&old);
    return likeness != MPI_UNEQUAL;
  });
}

class MpiWire final : public Wire {
 public:
  // Works on a duplicate, so that the program's messages and error handler are left alone.
  MpiWire(MPI_Comm original, double timeout)
      : comm_(run_collective<MPI_Comm>(timeout, [&](MPI_Comm* comm, MPI_Request* request) {
          return MPI_Comm_idup(original, comm, request);
        })) {
    const int any_has_abandoned =
        run_collective<int>(timeout, [&](int* flag, MPI_Request* request) {
          check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
          *flag = has_abandoned ? 1 : 0;
          return MPI_Iallreduce(MPI_IN_PLACE, flag, 1, MPI_INT, MPI_LOR, comm_, request);
        });
    const auto lock = lock_mpi();
    if (any_has_abandoned == 0) free_retired_like(comm_);
    retired.reserve(retired.size() + live_wires + 1);
    ++live_wires;
  }

  ~MpiWire() override {
    const std::lock_guard lock(mpi_mutex);
    --live_wires;
    retired.push_back(comm_);
  }

  const char* name() const override { return "mpi"; }
  bool allows_shorter_sends() const override { return true; }

  // Sends are synchronous. A plain send may count as done while its bytes wait in this process for
  // another call to MPI, which a rank that goes on to compute does not make.
  void* start(const Message& m) override {
    auto request = std::make_unique<Request>(Request{.is_send = m.is_send});
    const auto lock = lock_mpi();
    const int bytes = static_cast<int>(m.bytes);
    check(m.is_send ? MPI_Issend(m.data, bytes, MPI_BYTE, m.peer, m.tag, comm_, &request->handle)
                    : MPI_Irecv(m.data, bytes, MPI_BYTE, m.peer, m.tag, comm_, &request->handle));
    return request.release();
  }

  bool test(void* request) override {
    if (!is_done(static_cast<Request*>(request)->handle)) return false;
    delete static_cast<Request*>(request);
    return true;
  }

  bool abandon(void* request) noexcept override {
    const std::unique_ptr<Request> owner(static_cast<Request*>(request));
    const std::lock_guard lock(mpi_mutex);
    has_abandoned = true;
    if (is_finalizing || owner->handle == MPI_REQUEST_NULL) return false;
    if (!owner->is_send) MPI_Cancel(&owner->handle);
    MPI_Request_free(&owner->handle);
    return false;
  }

 private:
  struct Request {
    MPI_Request handle = MPI_REQUEST_NULL;
    bool is_send;
  };

  MPI_Comm comm_;
};

void connect(const MpiRequest& request, MpiWorld& world) {
  std::unique_lock lock = lock_mpi();
  initialize(request);
  MPI_Comm comm = request.comm ? MPI_Comm_f2c(*request.comm) : MPI_COMM_WORLD;
  require(comm != MPI_Comm{} && comm != MPI_COMM_NULL, "mpi_comm is not an MPI communicator");
  int flag = 0;
  check(MPI_Comm_test_inter(comm, &flag));
  require(flag == 0, "mpi_comm is an intercommunicator");
  check(MPI_Comm_rank(comm, &world.rank));
  check(MPI_Comm_size(comm, &world.size));
  check(MPI_Query_thread(&flag));
  world.allows_threads = flag >= MPI_THREAD_SERIALIZED;
  world.make_progress = make_progress;
  lock.unlock();
  world.wire = std::make_shared<MpiWire>(comm, request.timeout);
}

}  // namespace
}  // namespace shardwise::mpi

void shardwise::shardwise_connect_mpi(const MpiRequest& request, MpiWorld& world) {
  mpi::connect(request, world);
}
