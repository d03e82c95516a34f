// Where a process can be reached.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::net {

// As a user names it.
struct Endpoint {
  std::string host;
  int port = 0;

  // "host:port", or "[host]:port" for IPv6.
  static Endpoint parse(const std::string& text);
  // Takes the brackets off an IPv6 address.
  static std::string bare_host(const std::string& host);
  std::string describe() const;
};

// An IP address with a port, or an abstract Unix socket. It can be copied between processes.
class Address {
 public:
  // A local socket, whose name the kernel chooses when it is bound.
  Address();
  Address(const sockaddr* address, socklen_t size);

  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(bytes_.data()); }
  socklen_t size() const { return std::min<socklen_t>(size_, sizeof bytes_); }
  int family() const { return data()->sa_family; }
  bool is_local() const { return family() == AF_UNIX; }
  bool is_loopback() const;
  Address with_port(int port) const;
  std::string describe() const;

 private:
  alignas(4) std::array<char, 32> bytes_{};
  socklen_t size_;
};

// IPv4 first. Empty if the name is not known, or not yet.
std::vector<Address> resolve_all(const Endpoint& endpoint);
std::optional<Address> resolve(const Endpoint& endpoint);

// Whether `host` says "this machine" on every machine. It looks up no name.
bool names_loopback(const std::string& host);

// The same for processes that can reach each other's local sockets, and for no others.
uint64_t this_machine();

}  // namespace shardwise::net
