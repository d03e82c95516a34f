#include "comm/multinode/topology.hpp"

#include <atomic>

namespace shardwise::multinode {

Listener Listener::open(const net::Address& host, std::shared_ptr<Wire> wire, int peer) {
  static std::atomic<int> next_tag = kLanes;  // The first tags are the rendezvous's.
  auto network = std::make_unique<net::Network>(host);
  const Contact contact{network->address(), peer, wire ? next_tag.fetch_add(kLanes) : 0};
  return {host, std::move(wire), std::move(network), contact};
}

}  // namespace shardwise::multinode
