// Parses, resolves and prints addresses.
#include "net/address.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <memory>

#include "core/error.hpp"
#include "core/hash.hpp"

namespace shardwise::net {
namespace {

std::vector<Address> look_up(const std::string& host, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<Address> addresses;
  for (addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(entry->ai_addr, entry->ai_addrlen);
  }
  std::ranges::stable_sort(addresses, {}, [](const Address& a) { return a.family() != AF_INET; });
  return addresses;
}

}  // namespace

HostPort HostPort::parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  HostPort host_port{.host = bare_host(text.substr(0, colon))};
  const char* end = text.data() + text.size();
  require(colon != std::string::npos && colon > 0 &&
              std::from_chars(text.data() + colon + 1, end, host_port.port).ptr == end &&
              host_port.port >= 1 && host_port.port <= 65535,
          "the master is \"", text, "\", but must be HOST:PORT, with a port from 1 to 65535");
  return host_port;
}

std::string HostPort::bare_host(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

std::string HostPort::describe() const {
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
  return HostPort{.host = host.data(), .port = std::stoi(port.data())}.describe();
}

std::vector<Address> resolve_all(const HostPort& host_port) {
  std::vector<Address> addresses = look_up(host_port.host, 0);
  for (Address& address : addresses) address = address.with_port(host_port.port);
  return addresses;
}

std::optional<Address> resolve(const HostPort& host_port) {
  const std::vector<Address> addresses = resolve_all(host_port);
  return addresses.empty() ? std::nullopt : std::optional(addresses[0]);
}

bool names_loopback(const std::string& host) {
  const std::vector<Address> literal = look_up(host, AI_NUMERICHOST);
  return host == "localhost" || (!literal.empty() && literal[0].is_loopback());
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

uint64_t this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return fingerprint(cat(boot.empty() ? host_name() : boot, " ", network.st_ino, " ", geteuid()));
}

bool needs_ip(const std::vector<uint64_t>& machines) {
  return std::ranges::count(machines, machines[0]) != std::ssize(machines);
}

}  // namespace shardwise::net
