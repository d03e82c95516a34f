// Loads the UCX module, opens it on this rank's interface, exchanges addresses, and tries them.
#include "bootstrap/ucx.hpp"

#include <csignal>

#include "comm/gpu_transport.hpp"
#include "comm/multinode/message_queue.hpp"
#include "core/environment.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"
#include "net/route.hpp"

namespace shardwise::bootstrap {
namespace {

// As it loads, UCX takes over these signals: SIGHUP for its debug mode, and the others to print a
// backtrace. They are the program's, so its handlers are put back.
bool load_module_and_keep_signals() {
  std::map<int, struct sigaction> handlers;
  for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
    sigaction(signal, nullptr, &handlers[signal]);
  }
  SW_MODULE_FUNCTION("ucx", shardwise_open_ucx);
  for (const auto& [signal, handler] : handlers) sigaction(signal, &handler, nullptr);
  return true;
}

void load_module() {
  [[maybe_unused]] static const bool is_loaded = load_module_and_keep_signals();
}

std::shared_ptr<AddressedWire> open_ucx(const net::Address& host, bool is_required) {
  if (!is_required) check_ucx_is_allowed();
  const UcxRequest request{.interface = net::interface_of(host),
                           .is_ipv6 = host.family() == AF_INET6,
                           .is_named = !host.is_local() && env_text("SHARDWISE_INTERFACE")};
  if (!is_required && !net::is_first_of_its_interface(host)) {
    fail(Status::kUnavailable, "UCX would listen at the first address of ", request.interface,
         ", and the job uses ", host.describe());
  }
  load_module();
  std::shared_ptr<AddressedWire> wire;
  SW_MODULE_FUNCTION("ucx", shardwise_open_ucx)(request, wire);
  return wire;
}

// Has each machine's leader pass a byte to the one before it, and throws if that fails. UCX may
// start and yet reach nobody, as with a UCX_TLS that is meant for one machine, or with RDMA ports
// that are not connected to each other.
void check_reach(const std::shared_ptr<Wire>& wire, const Membership& member,
                 const Machines& machines) {
  if (!machines.is_leader(member.rank)) return;
  // Other jobs of this process may share the worker. The tag is this job's, and no communicator's.
  const int tag = static_cast<int>(fingerprint(member.job) >> 35) + (1 << 30);
  std::vector<multinode::Contact> contacts(member.size, {.tag = tag});
  for (int rank = 0; rank < member.size; ++rank) contacts[rank].wire_rank = rank;
  const auto leader_after = [&](int distance) {
    return machines.leader((machines.of(member.rank) + distance) % machines.count());
  };
  multinode::MessageQueue queue(wire, std::move(contacts), member.rank, 1);
  *queue.outbox() = {};
  queue.receive(leader_after(1), multinode::Channel::kNote, queue.inbox(), 1);
  queue.send(leader_after(machines.count() - 1), multinode::Channel::kNote, queue.outbox(), 1);
  const double limit = std::min(timeouts::kUcxSelfCheck, member.timeout / 2);
  queue.finish([&](const std::vector<int>& awaited, double idle) {
    member.check_joining();
    if (idle < limit) return;
    fail(Status::kUnavailable, "UCX did not reach ", name_ranks(awaited), " within ", limit, " s");
  });
}

}  // namespace

std::string ucx_version() {
  load_module();
  std::string version;
  SW_MODULE_FUNCTION("ucx", shardwise_ucx_version)(version);
  return version;
}

// A secret says that the network is not trusted. UCX serves whoever connects, and lets them write
// to the process's memory.
void check_ucx_is_allowed() {
  const std::string asked = asked_transport();
  if (asked == "tcp") fail(Status::kUnavailable, "SHARDWISE_TRANSPORT is \"tcp\"");
  if (asked == "ucx" || !env_text("SHARDWISE_TOKEN")) return;
  fail(Status::kUnavailable, "SHARDWISE_TOKEN is set, and UCX does not check who connects. ",
       "SHARDWISE_TRANSPORT=ucx uses it all the same");
}

std::shared_ptr<Wire> connect_ucx(Rendezvous& rendezvous, const Membership& member,
                                  const multinode::Topology& topology, bool is_required,
                                  FailureNote failure) {
  const auto succeeds = [&](const std::function<void()>& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      log(LogLevel::kInfo, cat("rank ", member.rank, " does not use UCX: ", error.what()));
      const bool is_interrupted = error.status() == Status::kPeer;
      if (is_required || is_interrupted) {
        failure = FailureNote::of(error.status(), cat("on rank ", member.rank, ", ", error.what()));
      }
      return false;
    }
  };

  std::shared_ptr<AddressedWire> wire;
  if (failure.status == Status{}) succeeds([&] { wire = open_ucx(topology.host, is_required); });
  const std::vector<std::string> addresses =
      rendezvous.share_text(wire ? wire->address() : "", failure);
  if (std::ranges::any_of(addresses, &std::string::empty)) return nullptr;

  wire->set_peers(member.rank, addresses);
  const uint8_t works = succeeds([&] { check_reach(wire, member, topology.machines); });
  return std::ranges::min(rendezvous.share(works, failure)) != 0 ? wire : nullptr;
}

}  // namespace shardwise::bootstrap
