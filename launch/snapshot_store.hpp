// Serves the snapshots of a machine from the supervisor, which outlives the ranks.
#pragma once

#include "core/host/cores.hpp"
#include "launch/snapshot_slots.hpp"

namespace shardwise::launch {

class SnapshotStore {
 public:
  SnapshotStore(const net::Token& token, int machine, const net::Address& host, double timeout)
      : slots_(machine, [] { return available_memory(); }), service_(token, machine, host) {
    const auto on_frame = [this](int client, const net::Frame& request) {
      service_.send(client, slots_.serve(request));
    };
    service_.start({.max_body = 2 * kMaxTransferBytes,
                    .timeout = timeout,
                    .on_frame = on_frame,
                    .on_lost = [](int /*client*/, const std::string& /*reason*/) {}});
  }

  SnapshotSlots& slots() { return slots_; }

 private:
  SnapshotSlots slots_;
  // Last, so that it closes before what its callbacks use is destroyed.
  net::Service service_;
};

}  // namespace shardwise::launch
