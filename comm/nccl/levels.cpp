// Turns a level into the fewest NCCL calls, for ranks that are spread over machines in any order.
#include "comm/nccl/levels.hpp"

#include "comm/nccl/memory.hpp"

namespace shardwise::nccl {
namespace {

std::vector<int> members_of(const Level& level) {
  std::vector<int> members(level.size());
  for (int number = 0; number < level.size(); ++number) {
    members[number] = level.member(level.slices().front(), number);
  }
  return members;
}

}  // namespace

Levels::Levels(const Membership& membership, const HostLink& host, Device& device)
    : machines_(*membership.machines),
      two_levels_(machines_, membership.rank),
      inside_(two_levels_.inside(), membership, host, device),
      across_(two_levels_.across(), membership, host, device) {}

LevelComm::LevelComm(const Level& level, const Membership& membership, const HostLink& host,
                     Device& device)
    : comm_(membership, host, device, {.channels = kChannels, .members = members_of(level)}),
      ranks_(membership.size) {
  const int end = membership.size;
  std::vector<int> roots(end, -1);  // The level leaves the other slices alone.
  for (const int slice : level.slices()) roots[slice] = level.root_number(slice);
  for (int first = 0; first < end;) {
    int slices = 1;
    while (first + slices < end && roots[first + slices] == roots[first]) ++slices;
    const int all = slices * comm_.size();
    bool takes_turns = first + all <= end;
    for (int i = 0; takes_turns && i < all; ++i) takes_turns = roots[first + i] == i / slices;
    if (roots[first] >= 0) {
      runs_.push_back({first, slices, takes_turns ? Run::kEveryMember : roots[first]});
    }
    first += takes_turns ? all : slices;
  }
}

void Levels::reduce_scatter(Buffer whole, Stream stream) {
  wholes_ = {&whole, 1};
  stream_ = stream;
  two_levels_.reduce_scatter(*this);
  wholes_ = {};
}

void Levels::all_gather(std::span<const Buffer> wholes, Stream stream) {
  wholes_ = wholes;
  stream_ = stream;
  two_levels_.all_gather(*this);
}

void LevelComm::run(std::span<const Buffer> wholes, bool reduces, Stream stream) {
  std::vector<Collective> calls;
  for (const Buffer& whole : wholes) {
    const size_t slice = whole.count / ranks_;
    for (const Run& run : runs_) {
      const size_t count = run.slices * slice;
      void* start = whole.slice(run.first * slice, 0).data;
      void* own = element(start, comm_.rank() * count, whole.dtype);
      if (run.root != Run::kEveryMember) {
        const Kind kind = reduces ? Kind::kReduce : Kind::kBroadcast;
        calls.push_back({{kind, whole.dtype, Op::kSum, run.root, count}, start, start});
      } else if (reduces) {
        calls.push_back({{Kind::kReduceScatter, whole.dtype, Op::kSum, 0, count}, start, own});
      } else {
        calls.push_back({{Kind::kAllGather, whole.dtype, Op::kSum, 0, count}, own, start});
      }
    }
  }
  comm_.run(calls, stream);
}

}  // namespace shardwise::nccl
