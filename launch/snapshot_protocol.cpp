// Parses what the snapshot stores and their clients tell each other. No I/O is done here.
#include "launch/snapshot_protocol.hpp"

#include <algorithm>

#include "comm/membership.hpp"

namespace shardwise::launch {

PartInfo PartInfo::parse(net::Unpacker& in) {
  const auto part = in.take<PartInfo>();
  require(part.ranks <= kMaxRanks && part.name.rank >= 0 && part.name.rank < part.ranks &&
              part.name.time >= 0 && part.name.time < INT64_MAX && part.shard_bytes <= part.bytes,
          "it names a part that no snapshot can have");
  return part;
}

std::vector<ListedPart> parse_listing(std::string_view answer, int machine) {
  std::vector<ListedPart> parts;
  for (net::Unpacker in(answer); !in.is_at_end();) {
    parts.push_back(
        {.info = PartInfo::parse(in), .folder = std::string(in.text()), .machine = machine});
  }
  return parts;
}

std::string StoreDirectory::pack() const {
  return net::pack(token, supervisor, machine, machines, addresses);
}

StoreDirectory StoreDirectory::unpack(std::string_view bytes) {
  net::Unpacker in(bytes);
  StoreDirectory directory{.token = in.take<net::Token>(),
                           .supervisor = in.take<pid_t>(),
                           .machine = in.take<int>(),
                           .machines = in.list<int>(),
                           .addresses = in.list<net::Address>()};
  const auto has_address = [&](int machine) {
    return machine >= 0 && machine < std::ssize(directory.addresses);
  };
  require(std::ranges::all_of(directory.machines, has_address) &&
              std::ranges::count(directory.machines, directory.machine) > 0,
          "the launcher's list of snapshot stores is malformed");
  return directory;
}

}  // namespace shardwise::launch
