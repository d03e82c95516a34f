// A rank's connection to the snapshot stores of its job.
#pragma once

#include <condition_variable>
#include <mutex>

#include "launch/snapshot_protocol.hpp"

namespace shardwise::launch {

// One thread at a time may use a client. Each call blocks, and throws what the store refuses with.
class SnapshotClient {
 public:
  // A part that can be read. If it is on this machine, `file` is its slot.
  struct OpenPart {
    PartInfo info;
    int machine;
    Descriptor file;
  };

  // `check` runs while a call waits, and may throw to give up.
  SnapshotClient(StoreDirectory directory, double timeout, std::function<void()> check);

  const StoreDirectory& directory() const { return directory_; }

  // Takes a slot on a machine, and returns the number by which `open_slot` opens it there. Of the
  // series' earlier snapshots, only those with the times `kept` stay on that machine.
  int reserve(int machine, const PartInfo& part, const std::string& folder,
              const std::vector<int64_t>& kept);
  Descriptor open_slot(int slot) const;
  // Fills a reserved slot of another machine.
  void write(int machine, const PartName& name, std::span<const std::byte> bytes);
  void complete(int machine, const PartName& name);

  // Returns the whole parts on all machines of the attempt.
  std::vector<ListedPart> list();
  // Opens a part on this machine, or else on `holder`.
  OpenPart open(const PartName& name, int holder);
  void read(const OpenPart& part, uint64_t offset, std::span<std::byte> into);

 private:
  std::string call(int machine, net::Frame request);

  StoreDirectory directory_;
  double timeout_;
  std::function<void()> check_;
  std::mutex mutex_;
  std::condition_variable answered_;
  // The machine that the call in progress waits for, and its answer.
  int asked_ = -1;
  std::optional<net::Frame> answer_;
  // Last, so that it closes before what its callbacks use is destroyed.
  std::optional<net::Service> service_;
};

}  // namespace shardwise::launch
