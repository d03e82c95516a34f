#include "comm/net/address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <cstring>
#include <fstream>
#include <memory>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/hash.hpp"
#include "core/host/descriptor.hpp"

namespace shardwise::net {
namespace {

std::optional<Address> look_up(const std::string& host, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return Address(entry->ai_addr, entry->ai_addrlen);
  }
  return Address(found->ai_addr, found->ai_addrlen);
}

// A datagram socket sends nothing when it is bound or connected, but learns its own address.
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

// The first address of the interface `name`, or else of any that may lead to other machines.
std::optional<Address> interface_address(const std::optional<std::string>& name) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) fail_system("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const std::string_view own = entry->ifa_name;
      const bool leads_out = (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
                             !own.starts_with("docker") && !own.starts_with("virbr");
      if (name ? own != *name : !leads_out) continue;
      if (family == AF_INET) return Address(entry->ifa_addr, sizeof(sockaddr_in));
      if (reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_scope_id != 0) continue;
      return Address(entry->ifa_addr, sizeof(sockaddr_in6));
    }
  }
  return std::nullopt;
}

}  // namespace

Endpoint Endpoint::parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  Endpoint endpoint{text.substr(0, colon)};
  const char* end = text.data() + text.size();
  require(colon != std::string::npos && colon > 0 &&
              std::from_chars(text.data() + colon + 1, end, endpoint.port).ptr == end &&
              endpoint.port >= 1 && endpoint.port <= 65535,
          "the master is \"", text, "\", but must be HOST:PORT, with a port from 1 to 65535");
  if (endpoint.host.starts_with('[') && endpoint.host.ends_with(']')) {
    endpoint.host = endpoint.host.substr(1, endpoint.host.size() - 2);
  }
  return endpoint;
}

std::string Endpoint::describe() const {
  return host.find(':') == std::string::npos ? cat(host, ":", port) : cat("[", host, "]:", port);
}

Address::Address() : size_(sizeof(sa_family_t)) {
  const sa_family_t family = AF_UNIX;
  std::memcpy(bytes_.data(), &family, sizeof family);
}

Address::Address(const sockaddr* address, socklen_t size) : size_(size) {
  std::memcpy(bytes_.data(), address, this->size());
}

bool Address::is_loopback() const {
  const std::string text = describe();
  return text.starts_with("127.") || text.starts_with("[::1]");
}

Address Address::with_port(int port) const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  Address changed = *this;
  const in_port_t swapped = htons(static_cast<in_port_t>(port));
  std::memcpy(&changed.bytes_[offsetof(sockaddr_in, sin_port)], &swapped, sizeof swapped);
  return changed;
}

std::string Address::describe() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (is_local() || getnameinfo(data(), size(), host.data(), host.size(), port.data(), port.size(),
                                NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "a local socket";
  }
  return Endpoint{host.data(), std::stoi(port.data())}.describe();
}

std::optional<Address> resolve(const Endpoint& endpoint) {
  const std::optional<Address> address = look_up(endpoint.host, 0);
  return address ? std::optional(address->with_port(endpoint.port)) : std::nullopt;
}

bool names_loopback(const std::string& host) {
  const std::optional<Address> literal = look_up(host, AI_NUMERICHOST);
  return host == "localhost" || (literal && literal->is_loopback());
}

Address master_address(const Endpoint& master) {
  const std::optional<Address> named = look_up(master.host, 0);
  // A machine's own name may mean loopback to itself, or an address that is translated on the way.
  const bool is_ours =
      named && own_end(*named, bind) && (names_loopback(master.host) || !named->is_loopback());
  const char* any = named && named->family() == AF_INET6 ? "::" : "0.0.0.0";
  return (is_ours ? named : look_up(any, AI_NUMERICHOST)).value().with_port(master.port);
}

Address outward_address(const std::optional<std::string>& master) {
  if (const auto name = env_text("SHARDWISE_INTERFACE")) {
    const std::optional<Address> address = interface_address(name);
    require(address.has_value(), "SHARDWISE_INTERFACE is \"", *name,
            "\", but this machine has no such interface with an address");
    return *address;
  }
  std::array<char, 256> own_name{};
  gethostname(own_name.data(), own_name.size() - 1);
  for (const std::string& host : {master.value_or(own_name.data()), std::string(own_name.data())}) {
    const std::optional<Address> target = resolve({host, 9});
    const std::optional<Address> own = target ? own_end(*target, connect) : std::nullopt;
    if (own && !own->is_loopback()) return *own;
  }
  if (const std::optional<Address> any = interface_address(std::nullopt)) return *any;
  fail(Status::kUnavailable, "the job spans machines, but this one has no network interface");
}

uint64_t this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> name{};
  if (boot.empty()) gethostname(name.data(), name.size() - 1);
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return fingerprint(cat(boot, name.data(), " ", network.st_ino, " ", geteuid()));
}

}  // namespace shardwise::net
