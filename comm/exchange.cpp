// Checks of an exchange as a whole.
#include "comm/exchange.hpp"

#include <algorithm>

namespace shardwise {

std::vector<LocalCopy> match_own_transfers(const Exchange& exchange, int rank) {
  std::vector<ConstBuffer> sends;
  std::vector<Buffer> receives;
  for (const Transfer& transfer : exchange.transfers) {
    if (transfer.peer == rank && transfer.is_send) sends.push_back(transfer.buffer);
    if (transfer.peer == rank && !transfer.is_send) receives.push_back(transfer.buffer);
  }
  require(sends.size() == receives.size(), "rank ", rank, " can send to itself only with ",
          "sw_send_recv or in a group, receiving as much from itself");
  std::vector<LocalCopy> copies;
  for (size_t i = 0; i < sends.size(); ++i) {
    if (sends[i].count != receives[i].count || sends[i].dtype != receives[i].dtype) {
      const std::string context = exchange.label.empty() ? "" : " in " + exchange.label;
      fail(Status::kArgument,
           describe_mismatch(rank, sends[i], rank, receives[i], " to itself" + context));
    }
    copies.push_back({.from = sends[i], .to = receives[i]});
  }
  return copies;
}

// One pass in the order of the addresses. It keeps the buffer that reaches furthest, and the
// written one that does.
void check_no_overlap(const Exchange& exchange, int rank) {
  if (exchange.transfers.size() < 2) return;
  std::vector<Transfer> sorted = exchange.transfers;
  if (!exchange.label.empty()) {
    for (const auto& [from, to] : match_own_transfers(exchange, rank)) {
      if (from.data != to.data) continue;
      std::erase_if(sorted,
                    [&](const Transfer& each) { return each.peer == rank && each.is_send; });
    }
  }
  const auto start = [](const Transfer& each) {
    return reinterpret_cast<uintptr_t>(each.buffer.data);
  };
  const auto end = [&](const Transfer* each) {
    return each != nullptr ? start(*each) + each->buffer.bytes() : 0;
  };
  std::ranges::sort(sorted, {}, start);
  const Transfer* furthest = nullptr;
  const Transfer* furthest_written = nullptr;
  for (const Transfer& next : sorted) {
    if (next.buffer.count == 0) continue;
    const Transfer* earlier = next.is_send ? furthest_written : furthest;
    if (earlier != nullptr && end(earlier) > start(next)) {
      fail(Status::kArgument, "the buffers of ", earlier->describe(), " and of ", next.describe(),
           " overlap", exchange.label.empty() ? "" : " in " + exchange.label);
    }
    if (end(&next) > end(furthest)) furthest = &next;
    if (!next.is_send) furthest_written = &next;
  }
}

}  // namespace shardwise
