// Decides for each gather between hosts whether the ranks run it together. No I/O is done here.
//
// An all-gather sends each shard to a machine once, over the fast wire, but needs every rank. A
// rank that reads the shards by itself needs nobody. So each rank asks before it gathers, and the
// answer is "together" only if all have asked for the same unit at the same position.
//
// The matchers form a tree, so that no rank talks to all. A matcher's *askers* are its own rank and
// its children. Until all have asked it can say "alone" by itself. Then it asks its parent for them
// all, and only passes on what it hears. So the ranks cannot come to different answers when a wait
// runs out.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace shardwise::reads {

// A rank's gathers are numbered from 1 within an *epoch*. All ranks begin a new one at each
// collective point, such as the end of a backward pass, which brings them back in step.
struct GatherPosition {
  uint64_t epoch = 0;
  uint64_t number = 0;

  auto operator<=>(const GatherPosition&) const = default;
};

enum class Verdict : uint8_t {
  kTogether,
  // The rest mean "alone": another rank has gone past, has yet to come, or wants another unit.
  kBehind,
  kAhead,
  kDiffers
};

struct GatherQuestion {
  GatherPosition position;
  uint64_t unit = 0;
  // Whether the asker waits for ranks that have yet to come.
  uint64_t waits = 1;
};

class GatherMatcher {
 public:
  struct Asker {
    int rank;
    uint64_t ticket;
  };
  // What is now due to be sent.
  struct Messages {
    std::vector<std::pair<Asker, Verdict>> answers;
    // For the parent's `ask`, and for its `settle`.
    std::optional<GatherQuestion> question;
    std::optional<std::pair<GatherPosition, Verdict>> settled;
  };

  GatherMatcher(size_t askers, bool is_root) : askers_(askers), is_root_(is_root) {}

  // An asker's position follows one that it has had an answer for, or has settled.
  Messages ask(Asker asker, const GatherQuestion& question) {
    Messages due;
    if (question.position <= settled_) {
      due.answers.emplace_back(asker, Verdict::kBehind);
      return due;
    }
    if (waiting_.empty()) open_ = question;
    waiting_.push_back(asker);
    if (question.unit != open_.unit) return decide(open_.position, Verdict::kDiffers);
    if (waiting_.size() < askers_) {
      return question.waits != 0 ? due : decide(open_.position, Verdict::kAhead);
    }
    if (is_root_) return hear(Verdict::kTogether);
    due.question = question;
    return due;
  }

  // An asker wants no all-gather up to this position: it has gone past, or has waited long enough.
  Messages settle(GatherPosition position, Verdict verdict) {
    Messages due;
    if (position <= settled_) return due;
    if (waiting_.size() < askers_) return decide(position, verdict);
    due.settled.emplace(position, verdict);
    return due;
  }

  // The parent has answered.
  Messages hear(Verdict verdict) {
    Messages due;
    if (waiting_.size() == askers_) answer_all(open_.position, verdict, due);
    return due;
  }

 private:
  Messages decide(GatherPosition position, Verdict verdict) {
    Messages due;
    answer_all(position, verdict, due);
    if (!is_root_) due.settled.emplace(position, verdict);
    return due;
  }

  void answer_all(GatherPosition position, Verdict verdict, Messages& due) {
    settled_ = position;
    for (const Asker& asker : std::exchange(waiting_, {})) due.answers.emplace_back(asker, verdict);
  }

  size_t askers_;
  bool is_root_;
  // No all-gather can still be agreed on at or before this position.
  GatherPosition settled_;
  GatherQuestion open_;
  std::vector<Asker> waiting_;
};

}  // namespace shardwise::reads
