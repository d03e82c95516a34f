// How the ranks of a communicator agree on the parts that it splits into.
#include "comm/cluster/site.hpp"
#include "comm/communicator.hpp"

namespace shardwise {
namespace {

constexpr const char* kSplit = "sw_comm_split";

struct Ballot {
  int color;
  int key;
  net::Token token;
};

// The whole's ranks that are in the part, in the part's order.
std::vector<int> members_of(const std::vector<Ballot>& ballots, int color) {
  std::vector<int> members = all_ranks(static_cast<int>(ballots.size()));
  std::erase_if(members, [&](int rank) { return ballots[rank].color != color; });
  std::stable_sort(members.begin(), members.end(),
                   [&](int a, int b) { return ballots[a].key < ballots[b].key; });
  return members;
}

// Collective. Null if the part is on one machine.
std::shared_ptr<cluster::Site> site_of(Communicator& comm, const std::vector<int>& members,
                                       const net::Token& token) {
  const cluster::Site& whole = *comm.membership().site;
  std::vector<int> places;
  places.reserve(members.size());
  for (const int rank : members) places.push_back(whole.machines.of(rank));
  cluster::Site part{cluster::Machines(places), {}, {}, token};
  comm.all_or_none(kSplit, [&] {
    if (part.machines.count() < 2) return;
    part.door = cluster::Door::open(whole.door.host, whole.door.wire, whole.door.contact.peer);
  });
  const std::vector<cluster::Contact> contacts = comm.share(part.door.contact, kSplit);
  for (const int rank : members) part.contacts.push_back(contacts[rank]);
  return part.machines.count() < 2 ? nullptr : std::make_shared<cluster::Site>(std::move(part));
}

}  // namespace

Membership Communicator::vote(int color, int key) {
  wait();
  const std::vector<Ballot> ballots = share(Ballot{color, key, net::Token::random()}, kSplit);
  const std::vector<int> members = color < 0 ? std::vector<int>() : members_of(ballots, color);
  const auto own = std::find(members.begin(), members.end(), rank());
  const std::string secret = net::pack(ballots[0].token, color);
  Membership part{static_cast<int>(own - members.begin()), static_cast<int>(members.size()),
                  cat("split ", ballots[0].token.sign(cat(color)).id()), timeout()};
  if (membership_.site) part.site = site_of(*this, members, net::Token::of_job(secret));
  if (size() == 1) return part;
  Roster& roster = host_transport_->roster();
  part.patrol = [members, &roster,
                 vigil = Vigil(roster, Vigil::Leavers::kHaveDoneTheirPart)]() mutable {
    roster.check();
    vigil.patrol(members, [] { return kSplit; });
  };
  return part;
}

}  // namespace shardwise
