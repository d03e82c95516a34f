// What carries bytes between machines: MPI, a framework's callbacks, or our own sockets.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "core/deadline.hpp"
#include "core/module.hpp"

namespace shardwise {

// A send and a receive match if they name each other's ranks and the same tag. They then have the
// same size, which is never 0, and match in the order of their starts.
struct Message {
  bool is_send;
  int peer;
  int tag;
  void* data;
  size_t bytes;
};

// Several threads may call a wire at once. Only `pause` waits.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual const char* name() const = 0;
  // Returns a request, which is tested until it is done, or else abandoned.
  virtual void* start(const Message& message) = 0;
  virtual bool test(void* request) = 0;
  // Returns whether the wire has let go of the message's memory.
  virtual bool abandon(void* /*request*/) noexcept { return false; }

  // Between tests, when none has succeeded for `idle` seconds.
  virtual void pause(double idle) { doze(idle); }

  static void doze(double idle) {
    if (idle < 1e-3) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(idle / 20, 1e-3)));
  }
};

struct MpiRequest {
  // From MPI_Comm_c2f. Absent: the world, and MPI is initialized if it has not been.
  std::optional<int> comm;
  double timeout;
  // As Farewell::say.
  bool (*before_finalize)(bool only_for_mpi);
};

struct MpiWorld {
  std::shared_ptr<Wire> wire;
  int rank = 0;
  int size = 0;
  // Whether threads other than the caller's may use the wire.
  bool allows_threads = false;
  // MPI may owe a peer an acknowledgement, and sends it only from within some call.
  void (*make_progress)() = nullptr;
};

// Collective.
SW_MODULE_API void shardwise_connect_mpi(const MpiRequest& request, MpiWorld& world);

}  // namespace shardwise
