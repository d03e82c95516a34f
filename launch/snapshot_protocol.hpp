// What ranks say to the supervisors that hold their snapshots.
//
// A *snapshot* is a checkpoint in memory, and a *part* is one rank's shard of it. The snapshots for
// one folder are a *series*. A supervisor keeps each part in a *slot*, which is an anonymous file.
// A rank on the same machine opens that file, and others read and write it by requests.
#pragma once

#include "launch/report.hpp"
#include "net/frame.hpp"
#include "net/service.hpp"

namespace shardwise::launch {

struct PartName {
  uint64_t series = 0;
  // The snapshot's Manifest::time.
  int64_t time = 0;
  int64_t rank = 0;

  bool operator==(const PartName&) const = default;
};

struct PartInfo {
  // Reads one from a message, and throws if no snapshot can have such a part.
  static PartInfo parse(net::Unpacker& in);

  PartName name;
  // How many parts the snapshot has.
  int64_t ranks = 0;
  // The part starts with so many bytes of shard. In rank 0's, the manifest follows.
  uint64_t shard_bytes = 0;
  uint64_t bytes = 0;
  // 1 if it is a copy from another machine, and else 0.
  int32_t is_backup = 0;
  // 1 if some earlier snapshot of the series has had all its backups, and else 0.
  int32_t follows_backed_up = 0;
};

// A whole part, and the machine whose store has listed it.
struct ListedPart {
  PartInfo info;
  std::string folder;
  int machine;
};

// Reads a machine's answer to kList, and throws if it is malformed.
std::vector<ListedPart> parse_listing(std::string_view answer, int machine);

// A slot starts with the name of its part, by which a reader can tell that it has been reused. The
// part's bytes start at this offset.
constexpr size_t kSlotHeaderBytes = 64;
// The most bytes that one request reads or writes.
constexpr size_t kMaxTransferBytes = size_t{1} << 20;

// The requests, with their fields and then those of their answers.
enum StoreFrame : uint8_t {
  // Takes a slot for a part, and frees those of the series' earlier snapshots that are not to be
  // kept. PartInfo, folder, the times to keep: the slot's descriptor.
  kReserve = 1,
  // PartName, offset, bytes.
  kWrite,
  // Says that a part is whole. PartName.
  kComplete,
  // No fields: PartInfo and folder of each whole part.
  kList,
  // PartName: PartInfo and the slot's descriptor, or nothing if the part is not here.
  kFind,
  // PartName, offset, length: the bytes.
  kRead,
  kAnswer,
  // The answer to a request that has failed: its status and message.
  kRefusal
};

// Tells the workers of an attempt where the stores are.
struct StoreDirectory {
  static constexpr const char* kVariable = "SHARDWISE_SNAPSHOTS";

  std::string pack() const;
  // Throws if `bytes` are malformed.
  static StoreDirectory unpack(std::string_view bytes);
  // Writes the directory to `file`, and returns the value for kVariable.
  std::string publish(const Report& file) const {
    file.write(pack());
    return file.path();
  }

  // Returns this process's directory, or nothing if its launcher holds no snapshots.
  static std::optional<StoreDirectory> of_process() {
    const std::optional<Report> file = Report::named_by(kVariable);
    const std::string bytes = file ? file->read() : "";
    return bytes.empty() ? std::nullopt : std::optional(unpack(bytes));
  }

  net::Token token;
  // The process of this machine's store, and the machine's number.
  pid_t supervisor = 0;
  int machine = 0;
  // The machines of the attempt, in order.
  std::vector<int> machines = {};
  // By machine.
  std::vector<net::Address> addresses = {};
};

}  // namespace shardwise::launch
