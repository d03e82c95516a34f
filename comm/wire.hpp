// The interface of what carries messages between machines: UCX, MPI, a framework's callbacks, or
// the library's own sockets. Also the entry points of the UCX and MPI modules.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/deadline.hpp"
#include "core/module.hpp"
#include "core/timeouts.hpp"

namespace shardwise {

// A send and a receive match if they name each other's ranks and the same tag, in the order of
// their starts. Neither is empty. They have the same size, unless the wire allows shorter sends.
struct Message {
  bool is_send = false;
  int peer;
  int tag;
  void* data;
  size_t bytes;
};

// Starts and tests messages. Several threads may call a wire at once. Only `pause` waits.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual const char* name() const = 0;
  // Whether a send may have fewer bytes than its receive has room for.
  virtual bool allows_shorter_sends() const { return false; }
  // Starts a message. Returns a request, which must be tested until it is done, or else abandoned.
  virtual void* start(const Message& message) = 0;
  virtual bool test(void* request) = 0;
  // Gives a request up. Returns whether the wire has let go of the message's memory.
  virtual bool abandon(void* /*request*/) noexcept { return false; }

  // Moves what can move now, on a wire whose `test` only looks. A caller that tests again and again
  // must call this or `pause` in between.
  virtual void progress() {}
  // Waits a moment between tests, when none has succeeded for `idle` seconds.
  virtual void pause(double idle) { back_off(idle); }

  static void back_off(double idle) {
    if (idle < timeouts::kWireYield) return std::this_thread::yield();
    timeouts::kWirePoll.sleep(idle);
  }
};

// A wire whose ranks must be told each other's addresses before the first message.
class AddressedWire : public Wire {
 public:
  // This rank's address, which is bytes of any kind and never empty.
  virtual std::string address() const = 0;
  // Takes the addresses of all ranks. It connects to none of them yet.
  virtual void set_peers(int rank, const std::vector<std::string>& addresses) = 0;
};

// Where UCX is to listen.
struct UcxRequest {
  // The network interface on which this rank talks to other machines.
  std::string interface;
  bool is_ipv6 = false;
  // Whether the user has named the interface. Only RDMA devices that belong to it are then used.
  bool is_named = false;
};

// Makes a wire over UCX. Throws kUnavailable if UCX cannot start.
SW_MODULE_API void shardwise_open_ucx(const UcxRequest& request,
                                      std::shared_ptr<AddressedWire>& wire);
SW_MODULE_API void shardwise_ucx_version(std::string& version);

// What the library asks of an MPI module.
struct MpiRequest {
  // A handle from MPI_Comm_c2f. Without one the world is used, and MPI is initialized if need be.
  std::optional<int> comm;
  double timeout;
  // Runs the exit hooks before MPI is finalized. Returns false if a communicator has ever failed.
  bool (*before_finalize)(bool only_for_mpi);
};

// What an MPI module returns.
struct MpiWorld {
  std::shared_ptr<Wire> wire;
  int rank = 0;
  int size = 0;
  // Whether threads other than the caller's may use the wire.
  bool allows_threads = false;
  // Calls into MPI, which may owe a peer an acknowledgement and sends it only from within a call.
  void (*make_progress)() = nullptr;
};

// Collective. Makes a wire over the requested MPI communicator.
SW_MODULE_API void shardwise_connect_mpi(const MpiRequest& request, MpiWorld& world);

}  // namespace shardwise
