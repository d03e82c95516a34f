// Where the ranks of a communicator are, when shared memory does not reach them all.
#pragma once

#include "comm/multinode/machines.hpp"
#include "comm/wire.hpp"
#include "net/network.hpp"

namespace shardwise::multinode {

// Between two ranks, each lane's messages keep their order, and no lane holds up another.
enum class Channel : uint8_t { kCollective, kSend, kReceipt };
constexpr int kLanes = 3;

// How to reach a rank.
struct Contact {
  net::Address address = {};
  // Its rank on the wire, and the first of the tags that it receives on. A wire serves all the
  // communicators that are split from one, so each takes tags that its process never used before.
  int peer = 0;
  int tag = 0;
};

// A rank's end of a site, which is opened before the ranks tell each other their contacts.
struct Listener {
  // `host` has no port. With a null `wire`, the network will carry the data too.
  static Listener open(const net::Address& host, std::shared_ptr<Wire> wire, int peer);

  net::Address host;
  std::shared_ptr<Wire> wire;
  std::unique_ptr<net::Network> network;
  Contact contact;
};

struct Topology {
  Machines machines;
  Listener door;
  std::vector<Contact> contacts;
  net::Token token;
};

}  // namespace shardwise::multinode
