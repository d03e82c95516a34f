// Splits a communicator. The ranks all-gather their colors and keys, and each works out the members
// of its own new group. The group's name and token derive from a random token of rank 0's.
#include "comm/communicator.hpp"
#include "comm/multinode/topology.hpp"

namespace shardwise {
namespace {

constexpr const char* kSplit = "sw_comm_split";

struct SplitRequest {
  int color;
  int key;
  net::Token token;
};

// Returns the ranks that passed `color`, in the order of their keys.
std::vector<int> members_of(const std::vector<SplitRequest>& requests, int color) {
  std::vector<int> members = all_ranks(static_cast<int>(requests.size()));
  std::erase_if(members, [&](int rank) { return requests[rank].color != color; });
  std::stable_sort(members.begin(), members.end(),
                   [&](int a, int b) { return requests[a].key < requests[b].key; });
  return members;
}

// Returns the topology of the new group, or null if it is on one machine. Collective.
std::shared_ptr<multinode::Topology> topology_of(Communicator& comm,
                                                 const std::vector<int>& members, int new_rank,
                                                 const net::Token& token) {
  const multinode::Topology& whole = *comm.membership().topology;
  std::vector<int> machines;
  machines.reserve(members.size());
  for (const int rank : members) machines.push_back(whole.machines.of(rank));
  multinode::Topology part{.machines = Machines(machines),
                           .host = whole.host,
                           .wire = whole.wire,
                           .wire_rank = whole.wire_rank};
  multinode::Contact own;
  comm.all_or_none(kSplit, [&] {
    if (part.machines.count() > 1) own = part.listen(token, new_rank);
  });
  const std::vector<multinode::Contact> contacts = comm.share(own, kSplit);
  for (const int rank : members) part.contacts.push_back(contacts[rank]);
  return part.machines.count() < 2 ? nullptr
                                   : std::make_shared<multinode::Topology>(std::move(part));
}

}  // namespace

Membership Communicator::agree_on_split(int color, int key) {
  wait();
  const std::vector<SplitRequest> requests =
      share(SplitRequest{color, key, net::Token::random()}, kSplit);
  const std::vector<int> members = color < 0 ? std::vector<int>() : members_of(requests, color);
  const auto own = std::find(members.begin(), members.end(), rank());
  const auto token = net::Token::of_job(net::pack(requests[0].token, color));
  Membership part{static_cast<int>(own - members.begin()), static_cast<int>(members.size()),
                  cat("split ", requests[0].token.sign(cat(color)).id()), timeout()};
  if (membership_.topology) part.topology = topology_of(*this, members, part.rank, token);
  if (size() == 1) return part;
  HealthMonitor& health = host_transport_->health();
  part.check_joining = [members, &health,
                        watch =
                            PeerWatch(health, PeerWatch::Leavers::kHaveDoneTheirPart)]() mutable {
    health.check();
    watch.check(members, [] { return kSplit; });
  };
  return part;
}

}  // namespace shardwise
