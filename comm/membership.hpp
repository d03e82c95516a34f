// A process's place in a communicator, and how errors name ranks.
#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "core/encoding.hpp"
#include "core/text.hpp"
#include "core/timeouts.hpp"

namespace shardwise {

constexpr int kMaxRanks = 4096;
constexpr int kMaxLocalRanks = 512;

class Machines;
namespace multinode {
struct Topology;
}

// What a communicator is for. Over NCCL that decides how many connections it makes, and when.
enum class Workload : uint8_t {
  kAny,
  // An engine's communicator, which runs collectives but no sends or receives.
  kEngine,
  // A communicator that was made with sw_comm_options::lightweight.
  kLight
};

struct Membership {
  int rank = 0;
  int size = 1;
  // A name that all the ranks share, and no other process.
  std::string job = {};
  double timeout = 0;
  // Null if shared memory reaches all the ranks.
  std::shared_ptr<multinode::Topology> topology = nullptr;
  // Is called now and then while the ranks join. Throws if it knows that one never will.
  std::function<void()> check_joining = [] {};
  Workload workload = Workload::kAny;
  // The codec in which the sums of a window of sources cross between machines.
  Codec compress = Codec::kNone;
  // The topology's machines, for the GPU transports. The Communicator sets it.
  const Machines* machines = nullptr;
};

inline std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Names sorted ranks for an error: "rank 2", "ranks 2, 5" or "ranks 2 to 9".
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::string names;
  for (size_t first = 0, end = 0; first < ranks.size(); first = end) {
    end = first + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    if (end - first < 3) end = first + 1;
    names += cat(first == 0 ? "" : ", ", ranks[first]);
    if (end > first + 1) names += cat(" to ", ranks[end - 1]);
  }
  return cat(ranks.size() == 1 ? "rank " : "ranks ", names);
}

}  // namespace shardwise
