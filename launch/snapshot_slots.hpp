// The memory in which a supervisor holds the snapshots of its machine. It only answers the ranks'
// requests: they decide what is kept, and what is copied to another machine. It has no socket.
#pragma once

#include <list>
#include <mutex>

#include "launch/attempt.hpp"
#include "launch/snapshot_protocol.hpp"

namespace shardwise::launch {

class SnapshotSlots {
 public:
  // `measure_memory` returns how many bytes of host memory are free.
  SnapshotSlots(int machine, std::function<size_t()> measure_memory)
      : machine_(machine), measure_memory_(std::move(measure_memory)) {}

  // Carries out a request, and returns the kAnswer or the kRefusal to send back.
  net::Frame serve(const net::Frame& request);
  bool holds_snapshots();
  // Says which machines train next. If they are others than before, so are the ranks here, and the
  // slots so far are not used again once they are free.
  void note_layout(const std::vector<Member>& members);

 private:
  // Its memory stays when it is freed, since the same rank will need as much at its next snapshot.
  struct Slot {
    enum State : uint8_t { kFree, kReserved, kWhole };

    Slot();
    ~Slot();
    Slot(const Slot&) = delete;

    Descriptor file;
    State state = kFree;
    PartInfo part;
    std::string folder;
    bool is_of_old_layout = false;
  };

  std::string answer(const net::Frame& request);
  int reserve(const PartInfo& part, std::string_view folder, const std::vector<int64_t>& kept);
  void grow(Slot& slot, const PartInfo& part) const;
  Slot* find(const PartName& name, Slot::State state);
  Slot& checked_range(const PartName& name, Slot::State state, uint64_t offset, uint64_t length);

  int machine_;
  std::function<size_t()> measure_memory_;
  std::mutex mutex_;
  std::list<Slot> slots_;
  std::vector<Member> layout_;
};

}  // namespace shardwise::launch
