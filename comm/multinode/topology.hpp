// Where the ranks of a communicator are and how they reach each other, if shared memory does not.
#pragma once

#include <atomic>

#include "comm/machines.hpp"
#include "comm/wire.hpp"
#include "net/service.hpp"

namespace shardwise::multinode {

// How many chunks of a send may be under way to one peer, and how many rounds of a collective.
constexpr int kChunksInFlight = 2;
constexpr int kRoundsInFlight = 4;

// A sequence of messages between two ranks. Each keeps its order, and none holds up another. Every
// chunk and every round that is under way has one.
enum class Channel : uint8_t {
  kAgreement,
  kNote,
  kFirstChunk,
  kFirstRound = kFirstChunk + kChunksInFlight
};
constexpr int kChannels = static_cast<int>(Channel::kFirstRound) + kRoundsInFlight;

inline Channel chunk_channel(int slot) {
  return static_cast<Channel>(static_cast<int>(Channel::kFirstChunk) + slot);
}
inline Channel round_channel(int slot) {
  return static_cast<Channel>(static_cast<int>(Channel::kFirstRound) + slot);
}

// How to reach a rank.
struct Contact {
  net::Address address = {};
  int wire_rank = 0;
  // The first of the tags that the rank receives on. A wire serves all the communicators that are
  // split from one, so each takes tags that its process has never used before.
  int tag = 0;
};

struct Topology {
  // Opens `service` for `rank` of the communicator, and returns the contact to give the others.
  Contact listen(const net::Token& token, int rank) {
    static std::atomic<int> next_tag = kChannels;  // The first tags are the rendezvous's.
    service = std::make_unique<net::Service>(token, rank, host);
    return {.address = service->address(),
            .wire_rank = wire ? wire_rank : rank,
            .tag = wire ? next_tag.fetch_add(kChannels) : 0};
  }

  Machines machines;
  // This machine's address for the others. It has no port.
  net::Address host = {};
  // Carries the data between machines. If it is null, the control plane's sockets do.
  std::shared_ptr<Wire> wire = nullptr;
  int wire_rank = 0;
  std::unique_ptr<net::Service> service = nullptr;
  // By rank.
  std::vector<Contact> contacts = {};
};

}  // namespace shardwise::multinode
