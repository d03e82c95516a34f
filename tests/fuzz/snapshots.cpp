// The target for snapshots: a store's requests, its listings and the catalog that is made of them,
// the directory of the stores, and a snapshot's path. The other targets have a snapshot's contents.
#include "checkpoint/snapshots/catalog.hpp"
#include "launch/snapshot_slots.hpp"
#include "tests/fuzz/samples.hpp"
#include "tests/fuzz/targets.hpp"

namespace shardwise::test::fuzz {
namespace {

using checkpoint::HeldSnapshot;
using checkpoint::SnapshotPath;

// These follow the store's own types. kAnswer is another machine's answer to kList.
enum OtherFrame : uint8_t { kDirectory = launch::kRefusal + 1, kPath, kNewLayout };

// Each slot is an open file, and a process may have few of those.
constexpr int kMaxRequests = 64;

void use_catalog(const std::vector<launch::ListedPart>& parts) {
  for (const HeldSnapshot& snapshot : checkpoint::assemble_snapshots(parts)) {
    insist(snapshot.time < INT64_MAX, "a later snapshot can be taken");
    if (!snapshot.is_whole()) continue;
    for (int64_t rank = 0; rank < std::ssize(snapshot.holders); ++rank) {
      const auto is_it = [&](const launch::ListedPart& part) {
        return part.info.name.time == snapshot.time && part.info.name.rank == rank &&
               part.info.ranks == std::ssize(snapshot.holders) &&
               part.info.shard_bytes <= part.info.bytes && part.machine == snapshot.holders[rank];
      };
      insist(std::ranges::any_of(parts, is_it), "a whole snapshot has each of its parts");
    }
    SnapshotPath path;
    insist(is_accepted([&] { path = SnapshotPath::parse(snapshot.path()); }) &&
               path.time == snapshot.time && path.holders == snapshot.holders,
           "a whole snapshot can be opened by its path");
  }
}

void use_directory(const launch::StoreDirectory& directory) {
  insist(std::ranges::count(directory.machines, directory.machine) > 0,
         "a machine is in its attempt");
  for (const int machine : directory.machines) {
    insist(machine >= 0 && machine < std::ssize(directory.addresses), "each store has an address");
  }
}

bool run_snapshots(std::string_view bytes) {
  launch::SnapshotSlots slots(0, [] { return size_t{4} << 20; });
  std::vector<launch::ListedPart> parts;
  int requests = 0;
  const bool is_valid = accepts_stream(bytes, [&](const net::Frame& frame) {
    require(++requests <= kMaxRequests, "there are too many");
    if (frame.type == launch::kAnswer) {
      parts = launch::parse_listing(frame.body, 1);
    } else if (frame.type == kDirectory) {
      use_directory(launch::StoreDirectory::unpack(frame.body));
    } else if (frame.type == kPath) {
      require(SnapshotPath::has_scheme(frame.body), "it is another path");
      insist(SnapshotPath::parse(frame.body).format().native() == frame.body,
             "no part of a path is ignored");
    } else if (frame.type == kNewLayout) {
      slots.note_layout({{.incarnation = requests}});
    } else {
      const net::Frame answer = slots.serve(frame);
      if (answer.type == launch::kAnswer) return;
      insist(net::Unpacker(answer.body).status() != Status::kSystem,
             "a bad request reaches no system call");
      fail(Status::kArgument, "the store has refused it");
    }
  });
  const net::Frame listing = slots.serve({launch::kList, {}});
  std::ranges::move(launch::parse_listing(listing.body, 0), std::back_inserter(parts));
  use_catalog(parts);
  return is_valid;
}

}  // namespace

Target snapshots_target() {
  using net::Frame;
  const launch::PartInfo part = sample_part(0);
  const std::vector<int64_t> kept = {4};
  const launch::StoreDirectory directory{.token = {}, .machines = {0, 1}, .addresses = {{}, {}}};
  const SnapshotPath path{.series = 1, .time = 5, .holders = {0, 1}};
  return {.name = "snapshots",
          .run = run_snapshots,
          .samples = {stream_of({Frame::of(launch::kReserve, part, "/run", kept),
                                 Frame::of(launch::kWrite, part.name, uint64_t{2}, "bytes"),
                                 Frame::of(launch::kComplete, part.name),
                                 Frame::of(launch::kFind, part.name),
                                 Frame::of(launch::kRead, part.name, uint64_t{1}, uint64_t{7}),
                                 Frame::of(kNewLayout),
                                 Frame::of(launch::kReserve, sample_part(0, 6), "/run", kept)}),
                      stream_of({Frame::of(launch::kAnswer, part, "/run", sample_part(1), "/run"),
                                 {kDirectory, directory.pack()},
                                 {kPath, path.format()}})}};
}

}  // namespace shardwise::test::fuzz
