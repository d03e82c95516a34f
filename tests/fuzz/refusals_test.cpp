// Input that is well formed but cannot be true is refused before any code relies on it.
#include <gtest/gtest.h>

#include <climits>

#include "checkpoint/legacy_set.hpp"
#include "checkpoint/snapshots/catalog.hpp"
#include "comm/membership.hpp"
#include "tests/fuzz/samples.hpp"

namespace shardwise::test::fuzz {
namespace {

using NoteKind = messages::Note::Kind;
constexpr size_t kSmallMessage = ScriptedPeer::kSmall;
constexpr size_t kLargeMessage = ScriptedPeer::kLarge;

TEST(Refusal, OfAListOfOptimizersThatLeavesItsFolder) {
  const std::string member = "optimizer-0-" + std::string(32, 'a');
  const auto parse = [](const std::string& name) {
    return checkpoint::parse_set_list(cat(R"({"folders":[")", name, R"("]})"));
  };
  EXPECT_EQ(parse(member).at(0), member);
  for (const std::string& name : {cat(".."), cat(""), "../" + member, member + "\\u0000"}) {
    EXPECT_THROW(parse(name), Error) << name;
  }
}

TEST(Refusal, OfANoteWithAValueThatItsTypeLacks) {
  using messages::Note;
  for (const size_t offset : {offsetof(Note, kind), offsetof(Note, is_from_sender),
                              offsetof(Note, has_data), offsetof(Note, dtype)}) {
    std::string bytes = net::pack(ScriptedPeer::note(NoteKind::kOffer, kSmallMessage, true));
    EXPECT_NO_THROW(ScriptedPeer().say(bytes));
    bytes[offset] = 100;
    EXPECT_THROW(ScriptedPeer().say(bytes), Error) << offset;
  }
}

TEST(Refusal, OfAnOfferThatClaimsToHoldMoreThanItCan) {
  messages::Note offer = ScriptedPeer::note(NoteKind::kOffer, kLargeMessage, true);
  offer.has_data = true;
  EXPECT_THROW(ScriptedPeer().say(net::pack(offer)), Error);
}

TEST(Refusal, OfANoteOutOfTurn) {
  const auto about_send = [](NoteKind kind) {
    return net::pack(ScriptedPeer::note(kind, kLargeMessage, false));
  };
  for (const NoteKind kind :
       {NoteKind::kStart, NoteKind::kReceipt, NoteKind::kPropose, NoteKind::kConfirm}) {
    EXPECT_THROW(ScriptedPeer().say(about_send(kind)), Error) << static_cast<int>(kind);
  }
  // The receipt comes while the data is still moving.
  for (const NoteKind second : {NoteKind::kAccept, NoteKind::kReceipt}) {
    ScriptedPeer peer;
    peer.say(about_send(NoteKind::kAccept));
    EXPECT_THROW(peer.say(about_send(second)), Error) << static_cast<int>(second);
  }
  const messages::Note unoffered = ScriptedPeer::note(NoteKind::kStart, kLargeMessage, true);
  EXPECT_THROW(ScriptedPeer().say(net::pack(unoffered)), Error);
}

TEST(Refusal, OfAStatusThatNoLauncherCanHave) {
  using launch::Attempt;
  using launch::MachineStatus;
  const std::vector<void (*)(MachineStatus&)> changes = {
      [](MachineStatus& status) { status.member.machine = kSampleMachines; },
      [](MachineStatus& status) { status.phase = MachineStatus::Phase{9}; },
      [](MachineStatus& status) { status.attempt.number = INT_MAX; },
      [](MachineStatus& status) { status.attempt.task = Attempt::Task{9}; },
      [](MachineStatus& status) { status.attempt.task = Attempt::Task::kEnd; },
      [](MachineStatus& status) { status.attempt.members[1].machine = 0; },
      [](MachineStatus& status) { status.attempt.history.restarts = INT_MAX; },
      [](MachineStatus& status) { status.attempt.history.repeats = INT_MAX; },
      [](MachineStatus& status) { status.ending.cause = static_cast<launch::Ending::Cause>(9); },
      [](MachineStatus& status) { status.ending.outcome.status = Status{-1}; }};
  EXPECT_NO_THROW(MachineStatus::unpack(sample_status(1).pack(), kSampleMachines));
  for (size_t i = 0; i < changes.size(); ++i) {
    MachineStatus status = sample_status(1);
    changes[i](status);
    EXPECT_THROW(MachineStatus::unpack(status.pack(), kSampleMachines), Error) << i;
  }
}

TEST(Refusal, OfAContactThatNoLauncherCanBe) {
  for (const launch::Member& member :
       {launch::Member{.machine = 0, .workers = 1},
        launch::Member{.machine = 2, .workers = kMaxLocalRanks + 1},
        launch::Member{.machine = 2, .incarnation = INT_MAX, .workers = 1}}) {
    launch::MachineStatus status = sample_status(1);
    status.contacts[2].member = member;
    const launch::Invitation invitation{.key = {}, .master = {}, .contacts = status.contacts};
    EXPECT_THROW(launch::MachineStatus::unpack(status.pack(), kSampleMachines), Error);
    EXPECT_THROW(launch::Invitation::unpack(invitation.pack(), kSampleMachines), Error);
  }
}

TEST(Refusal, OfAPartThatNoSnapshotCanHave) {
  launch::PartInfo shorter_than_its_shard = sample_part(0);
  shorter_than_its_shard.bytes = 1;
  EXPECT_EQ(launch::parse_listing(net::pack(sample_part(1), "/run"), 0).size(), 1);
  for (const launch::PartInfo& part :
       {sample_part(-1), sample_part(2), sample_part(0, INT64_MAX), shorter_than_its_shard}) {
    EXPECT_THROW(launch::parse_listing(net::pack(part, "/run"), 0), Error);
  }
}

TEST(Refusal, OfASnapshotWhosePartsDisagreeAboutTheirNumber) {
  launch::PartInfo of_three = sample_part(1);
  of_three.ranks = 3;
  const auto snapshots =
      checkpoint::assemble_snapshots({{of_three, "/run", 0}, {sample_part(0), "/run", 0}});
  EXPECT_EQ(std::ranges::count_if(snapshots, &checkpoint::HeldSnapshot::is_whole), 0);
}

TEST(Refusal, OfASnapshotsPathWithAnythingElseInIt) {
  using checkpoint::SnapshotPath;
  EXPECT_EQ(SnapshotPath::parse("snapshot://12/5/0/1").holders, std::vector({0, 1}));
  for (const char* path : {"snapshot://12/5", "snapshot://12/5/0/x", "snapshot://12x5/0"}) {
    EXPECT_THROW(SnapshotPath::parse(path), Error) << path;
  }
}

TEST(Refusal, OfADirectoryThatLacksAStore) {
  for (const std::vector<int>& machines : {std::vector{0, 1}, std::vector<int>{}}) {
    const launch::StoreDirectory directory{.token = {}, .machines = machines, .addresses = {{}}};
    EXPECT_THROW(launch::StoreDirectory::unpack(directory.pack()), Error);
  }
}

}  // namespace
}  // namespace shardwise::test::fuzz
