// Lists this machine's interfaces, looks up routes, and probes a name's addresses.
#include "net/route.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>

#include <algorithm>
#include <memory>

#include "core/deadline.hpp"
#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/host/descriptor.hpp"
#include "core/timeouts.hpp"

namespace shardwise::net {
namespace {

// The port of a route that is only looked up. Nothing is sent to it.
constexpr int kAnyPort = 9;
constexpr int kPollMilliseconds = static_cast<int>(1000 * timeouts::kAddressProbePoll);

struct Interface {
  std::string name;
  Address address;
  // Whether the interface may lead to other machines.
  bool leads_out;
};

// Lists this machine's interfaces, with an entry for each address, IPv4 first.
std::vector<Interface> interfaces() {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_system("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const auto* six = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr);
      if (family == AF_INET6 && six->sin6_scope_id != 0) continue;
      const std::string name = entry->ifa_name;
      const bool leads_out = (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
                             !name.starts_with("docker") && !name.starts_with("virbr");
      const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      found.push_back({.name = name, .address = {entry->ifa_addr, size}, .leads_out = leads_out});
    }
  }
  return found;
}

// Returns the address that a datagram socket gets when `attach`, which is bind or connect, is
// called with `address`. Neither call sends anything.
std::optional<Address> own_end(const Address& address,
                               int (*attach)(int, const sockaddr*, socklen_t)) {
  const Descriptor probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  auto* generic = reinterpret_cast<sockaddr*>(&own);
  if (attach(probe.get(), address.data(), address.size()) != 0 ||
      getsockname(probe.get(), generic, &size) != 0) {
    return std::nullopt;
  }
  return Address(generic, size).with_port(0);
}

bool is_ours(const Address& address) { return own_end(address.with_port(0), bind).has_value(); }
bool is_routed(const Address& address) { return !address.is_local() && !address.is_loopback(); }

// Connects to all addresses at once, and returns the first that accepts, or else one that refuses.
std::optional<Address> first_to_answer(const std::vector<Address>& addresses) {
  std::vector<Descriptor> sockets;
  std::vector<pollfd> calls;
  std::optional<Address> refused;
  for (const Address& address : addresses) {
    const int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    const int fd = sockets.emplace_back(socket(address.family(), type, 0)).get();
    const bool is_calling =
        connect(fd, address.data(), address.size()) == 0 || errno == EINPROGRESS;
    if (!is_calling && errno == ECONNREFUSED) refused = address;
    calls.push_back({.fd = is_calling ? fd : -1, .events = POLLOUT, .revents = 0});
  }
  const auto is_open = [](const pollfd& call) { return call.fd >= 0; };
  for (const Stopwatch waited; std::ranges::any_of(calls, is_open);) {
    const double limit = refused ? timeouts::kAddressProbeAfterRefusal : timeouts::kAddressProbe;
    if (waited.seconds() >= limit) break;
    if (poll(calls.data(), calls.size(), kPollMilliseconds) <= 0) continue;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].revents == 0) continue;
      int error = 0;
      socklen_t size = sizeof error;
      getsockopt(std::exchange(calls[i].fd, -1), SOL_SOCKET, SO_ERROR, &error, &size);
      if (error == 0) return addresses[i];
      if (error == ECONNREFUSED && !refused) refused = addresses[i];
    }
  }
  return refused;
}

}  // namespace

std::optional<Address> reachable_address(const HostPort& host_port) {
  const std::vector<Address> addresses = resolve_all(host_port);
  if (addresses.empty()) return std::nullopt;
  return addresses.size() == 1 ? addresses[0] : first_to_answer(addresses).value_or(addresses[0]);
}

Address master_address(const HostPort& master) {
  const std::vector<Address> named = resolve_all(master);
  // A machine's own name may mean loopback to itself, or an address that is translated on the way.
  const bool is_plain = named.size() == 1 && is_routed(named[0]) && is_ours(named[0]);
  if (is_plain || (names_loopback(master.host) && !named.empty())) return named[0];
  const auto is_own_six = [](const Address& a) { return a.family() == AF_INET6 && is_ours(a); };
  const bool needs_six =
      !named.empty() && (named[0].family() == AF_INET6 || std::ranges::any_of(named, is_own_six));
  return resolve({.host = needs_six ? "::" : "0.0.0.0", .port = master.port}).value();
}

// SHARDWISE_INTERFACE decides if it is set. Otherwise the address is this machine's end of the
// first route that exists to the master or to its own host name, or else that of its first
// interface.
Address outward_address(const Address& own_view, std::span<const Address> views) {
  const std::vector<Interface> own = interfaces();
  if (const auto name = env_text("SHARDWISE_INTERFACE")) {
    const auto named = std::ranges::find(own, *name, &Interface::name);
    require(named != own.end(), "SHARDWISE_INTERFACE is \"", *name,
            "\", but this machine has no such interface with an address");
    return named->address;
  }

  // On the master's machine its own view says little. What counts is where the others found it.
  std::vector<Address> targets;
  if (is_routed(own_view) && !is_ours(own_view)) targets.push_back(own_view);
  for (const Address& view : views) {
    if (view.describe() != own_view.describe()) targets.push_back(view);
  }
  targets.push_back(own_view);
  for (const Address& named : resolve_all({.host = host_name()})) targets.push_back(named);
  for (const Address& target : targets) {
    if (!is_routed(target)) continue;
    if (const auto end = own_end(target.with_port(kAnyPort), connect)) return *end;
  }

  const auto any = std::ranges::find(own, true, &Interface::leads_out);
  if (any != own.end()) return any->address;
  fail(Status::kUnavailable, "the job spans machines, but this one has no network interface");
}

std::string interface_of(const Address& address) {
  for (const Interface& each : interfaces()) {
    if (each.address.describe() == address.describe()) return each.name;
  }
  return "lo";
}

bool is_first_of_its_interface(const Address& address) {
  const std::string name = interface_of(address);
  for (const Interface& each : interfaces()) {
    if (each.name != name || each.address.family() != address.family()) continue;
    return each.address.describe() == address.describe();
  }
  return false;
}

}  // namespace shardwise::net
