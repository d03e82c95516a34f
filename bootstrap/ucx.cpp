// Loads the UCX module, opens it on this rank's interface, and exchanges the ranks' addresses.
#include "bootstrap/ucx.hpp"

#include <csignal>

#include "comm/gpu_transport.hpp"
#include "core/environment.hpp"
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

std::shared_ptr<Wire> connect_ucx(Rendezvous& rendezvous, int rank, const net::Address& host,
                                  bool is_required, FailureNote failure) {
  std::shared_ptr<AddressedWire> wire;
  try {
    if (failure.status == Status{}) wire = open_ucx(host, is_required);
  } catch (const Error& error) {
    if (is_required)
      failure = FailureNote::of(error.status(), cat("on rank ", rank, ", ", error.what()));
    log(LogLevel::kInfo, cat("rank ", rank, " does not use UCX: ", error.what()));
  }
  const std::vector<std::string> addresses =
      rendezvous.share_text(wire ? wire->address() : "", failure);
  if (std::ranges::any_of(addresses, &std::string::empty)) return nullptr;
  wire->set_peers(rank, addresses);
  return wire;
}

}  // namespace shardwise::bootstrap
