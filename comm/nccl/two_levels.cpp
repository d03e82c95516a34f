// Cuts a buffer into the calls of each level, for ranks that are spread over machines in any order.
#include "comm/nccl/two_levels.hpp"

#include "comm/machines.hpp"
#include "comm/nccl/memory.hpp"

namespace shardwise::nccl {
namespace {

// Returns this rank's counterpart on each machine.
std::vector<int> same_place(const Membership& membership) {
  const Machines& machines = *membership.machines;
  std::vector<int> ranks(machines.count());
  for (int machine = 0; machine < machines.count(); ++machine) {
    ranks[machine] = machines.delegate(machine, membership.rank);
  }
  return ranks;
}

// Inside a machine, a slice belongs to the rank with its owner's place.
std::vector<int> roots_inside(const Machines& machines) {
  std::vector<int> roots(machines.ranks());
  for (int slice = 0; slice < machines.ranks(); ++slice) roots[slice] = machines.local_rank(slice);
  return roots;
}

std::vector<int> roots_across(const Membership& membership) {
  const Machines& machines = *membership.machines;
  std::vector<int> roots(machines.ranks(), -1);
  for (const int slice : same_place(membership)) roots[slice] = machines.of(slice);
  return roots;
}

}  // namespace

TwoLevels::TwoLevels(const Membership& membership, const HostLink& host, Device& device)
    : size_(membership.size),
      inside_(membership, host, device, membership.machines->local_peers(membership.rank),
              roots_inside(*membership.machines)),
      across_(membership, host, device, same_place(membership), roots_across(membership)) {}

TwoLevels::Level::Level(const Membership& membership, const HostLink& host, Device& device,
                        const std::vector<int>& members, const std::vector<int>& roots)
    : comm(membership, host, device, {.channels = kChannels, .members = members}) {
  const int end = static_cast<int>(roots.size());
  for (int first = 0; first < end;) {
    int slices = 1;
    while (first + slices < end && roots[first + slices] == roots[first]) ++slices;
    const int all = slices * comm.size();
    bool takes_turns = first + all <= end;
    for (int i = 0; takes_turns && i < all; ++i) takes_turns = roots[first + i] == i / slices;
    if (roots[first] >= 0)
      runs.push_back({first, slices, takes_turns ? Run::kEveryRank : roots[first]});
    first += takes_turns ? all : slices;
  }
}

void TwoLevels::reduce_scatter(Buffer whole, Stream stream) {
  run(inside_, true, {&whole, 1}, stream);
  run(across_, true, {&whole, 1}, stream);
}

void TwoLevels::all_gather(std::span<const Buffer> wholes, Stream stream) {
  run(across_, false, wholes, stream);
  run(inside_, false, wholes, stream);
}

// Runs all of a level's calls as one NCCL group.
void TwoLevels::run(Level& level, bool reduces, std::span<const Buffer> wholes,
                    Stream stream) const {
  std::vector<Collective> calls;
  for (const Buffer& whole : wholes) {
    const size_t slice = whole.count / size_;
    for (const Run& run : level.runs) {
      const size_t count = run.slices * slice;
      void* start = whole.slice(run.first * slice, 0).data;
      void* own = element(start, level.comm.rank() * count, whole.dtype);
      if (run.root != Run::kEveryRank) {
        const Kind kind = reduces ? Kind::kReduce : Kind::kBroadcast;
        calls.push_back({{kind, whole.dtype, Op::kSum, run.root, count}, start, start});
      } else if (reduces) {
        calls.push_back({{Kind::kReduceScatter, whole.dtype, Op::kSum, 0, count}, start, own});
      } else {
        calls.push_back({{Kind::kAllGather, whole.dtype, Op::kSum, 0, count}, own, start});
      }
    }
  }
  level.comm.run(calls, stream);
}

}  // namespace shardwise::nccl
