// Valid messages, and a peer that says what it is told, for the targets and the tests of refusals.
#pragma once

#include "comm/messages/conversation.hpp"
#include "launch/attempt.hpp"
#include "launch/snapshot_protocol.hpp"

namespace shardwise::test::fuzz {

constexpr int kSampleMachines = 3;

// The status of an idle machine that hears all others, after their first attempt.
inline launch::MachineStatus sample_status(int machine) {
  launch::MachineStatus status;
  status.attempt.number = 1;
  for (int each = 0; each < kSampleMachines; ++each) {
    const launch::Member member{.machine = each, .workers = 2};
    status.attempt.members.push_back(member);
    status.contacts.push_back({.member = member, .address = {}, .port = 1024, .is_heard = 1});
  }
  status.member = status.contacts[machine].member;
  status.electorates = {{.attempt = 1, .is_confirmed = true, .members = status.attempt.members}};
  return status;
}

// One of the two parts of a snapshot.
inline launch::PartInfo sample_part(int64_t rank, int64_t time = 5) {
  return {
      .name = {.series = 1, .time = time, .rank = rank}, .ranks = 2, .shard_bytes = 4, .bytes = 8};
}

// A conversation on the host with a peer whose notes the caller makes up. This rank has posted a
// send and a receive of kSmall bytes, which fit into an offer, and of kLarge bytes. Each has its
// size as its tag, and the sends have the ids 0 and 1.
class ScriptedPeer final : private messages::Link {
 public:
  static constexpr size_t kSmall = 8;
  static constexpr size_t kLarge = 200;

  ScriptedPeer() {
    for (const bool is_send : {true, false}) {
      for (const size_t bytes : {kSmall, kLarge}) {
        const Buffer buffer{buffers_.emplace_back(bytes, kUntouched).data(), bytes, Dtype::kU8};
        const Transfer transfer{.is_send = is_send, .peer = 1, .buffer = buffer};
        requests_.push_back(std::make_shared<messages::Request>(
            messages::Request{.transfer = transfer, .tag = static_cast<int64_t>(bytes)}));
        conversation_.post(requests_.back());
      }
    }
    conversation_.listen_for_good();
    conversation_.advance();
  }

  // A note of the peer's about its send with that size, or its receive.
  static messages::Note note(messages::Note::Kind kind, size_t bytes, bool is_from_sender) {
    messages::Note note;
    std::memset(&note, 0, sizeof note);  // So that its padding is defined too.
    note.kind = kind;
    note.is_from_sender = is_from_sender;
    note.has_data = bytes == kSmall;
    note.dtype = Dtype::kU8;
    note.id = bytes == kSmall ? 0 : 1;
    note.tag = static_cast<int64_t>(bytes);
    note.count = bytes;
    return note;
  }

  // Delivers the bytes of a note. The conversation advances once, which moves kSmall bytes of data.
  void say(std::string_view bytes) {
    require(bytes.size() == sizeof(messages::Note), "it is not a note");
    next_ = messages::Note::parse(reinterpret_cast<const std::byte*>(bytes.data()));
    conversation_.advance();
  }
  // Advances the conversation until it waits for another note.
  void settle() {
    while (conversation_.advance()) {
    }
  }

  const messages::Conversation& conversation() const { return conversation_; }
  const std::vector<messages::RequestPtr>& requests() const { return requests_; }
  // Whether the buffers of the sends are as they were.
  bool has_intact_sends() const {
    return buffers_[0] == std::vector(kSmall, kUntouched) &&
           buffers_[1] == std::vector(kLarge, kUntouched);
  }

 private:
  static constexpr std::byte kUntouched{0xAA};

  bool put_note(int /*peer*/, const messages::Note& /*note*/) override { return true; }
  bool take_note(int /*peer*/, messages::Note& note) override {
    if (!next_) return false;
    note = *std::exchange(next_, std::nullopt);
    return true;
  }
  size_t put_data(int /*peer*/, std::span<const std::byte> rest) override {
    return std::min(rest.size(), kSmall);
  }
  size_t take_data(int /*peer*/, std::span<std::byte> rest) override {
    const std::span<std::byte> part = rest.first(std::min(rest.size(), kSmall));
    std::ranges::fill(part, std::byte{1});
    return part.size();
  }
  std::optional<PeerExit> exit_of(int /*peer*/) override { return std::nullopt; }
  bool wakes(int /*peer*/) const override { return false; }
  uint32_t take_ticket() override { return 0; }
  void sleep(uint32_t /*ticket*/, double /*seconds*/) override {}
  void wake() override {}

  std::vector<std::vector<std::byte>> buffers_;
  std::vector<messages::RequestPtr> requests_;
  std::optional<messages::Note> next_;
  messages::Conversation conversation_{0, 1, *this, nullptr};
};

}  // namespace shardwise::test::fuzz
