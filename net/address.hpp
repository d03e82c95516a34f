// Host names and socket addresses, and the identity of a machine.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::net {

// A host and a port as a user gives them, before the name is resolved.
struct HostPort {
  std::string host;
  int port = 0;

  // Parses "host:port", or "[host]:port" for IPv6.
  static HostPort parse(const std::string& text);
  // Takes the brackets off an IPv6 address.
  static std::string bare_host(const std::string& host);
  std::string describe() const;
};

// An IP address with a port, or an abstract Unix socket. It can be copied between processes.
class Address {
 public:
  // Makes the address of a local (Unix) socket, whose name the kernel chooses when it is bound.
  Address();
  Address(const sockaddr* address, socklen_t size);

  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(bytes_.data()); }
  socklen_t size() const { return std::min<socklen_t>(size_, sizeof bytes_); }
  int family() const { return data()->sa_family; }
  bool is_local() const { return family() == AF_UNIX; }
  bool is_loopback() const;
  bool has_port() const { return !is_local() && with_port(0).bytes_ != bytes_; }
  Address with_port(int port) const;
  std::string describe() const;

 private:
  alignas(4) std::array<char, 32> bytes_{};
  socklen_t size_;
};

// Returns the addresses of a name, IPv4 first. There are none if the name is not known, or not yet.
std::vector<Address> resolve_all(const HostPort& host_port);
// Returns the first address of a name.
std::optional<Address> resolve(const HostPort& host_port);

// Whether `host` says "this machine" on every machine. It looks up no name.
bool names_loopback(const std::string& host);

std::string host_name();

// Identifies this process's machine. Processes are on one machine if they share a kernel, a network
// namespace and a user, and so can reach each other's local sockets.
uint64_t this_machine();
// Whether processes on `machines`, which are values of this_machine, need IP to reach each other.
bool needs_ip(const std::vector<uint64_t>& machines);

}  // namespace shardwise::net
