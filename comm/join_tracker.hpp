// Rank 0's record of which ranks have joined a rendezvous, and the message with which they join.
#pragma once

#include "comm/membership.hpp"
#include "core/deadline.hpp"
#include "core/hash.hpp"

namespace shardwise {

// The message in which a rank tells rank 0 who it is, and how long it will wait.
struct Hello {
  static constexpr uint64_t kVersion = fingerprint(SHARDWISE_VERSION);

  static Hello of(const Membership& member, const Deadline& deadline) {
    return {kVersion, member.rank, member.size, deadline.seconds_left(), member.timeout};
  }

  uint64_t version;
  int32_t rank;
  int32_t size;
  double seconds_left;
  double timeout;
};

class JoinTracker {
 public:
  explicit JoinTracker(const Membership& first)
      : size_(first.size), timeout_(first.timeout), deadline_(timeout_), absent_(all_ranks(size_)) {
    absent_.erase(absent_.begin());
  }

  // Records that a rank has joined, or throws if it does not fit the job. `place` describes the
  // rendezvous in errors.
  void admit(const Hello& hello, std::string_view place) {
    if (hello.version != Hello::kVersion) {
      fail(Status::kMismatch, "ranks 0 and ", hello.rank, " run different versions of Shardwise");
    }
    if (hello.size != size_ || hello.rank < 0 || hello.rank >= size_) {
      fail(Status::kMismatch, "rank 0 expects ", size_, " ranks, but rank ", hello.rank,
           " expects ", hello.size);
    }
    if (std::erase(absent_, hello.rank) == 0) {
      fail(Status::kMismatch, "two processes say that they are rank ", hello.rank, " ", place);
    }
    // Only rank 0 knows who is missing, so it keeps the earliest deadline for all.
    if (hello.seconds_left >= 0 && hello.seconds_left < deadline_.seconds_left()) {
      deadline_ = Deadline(hello.seconds_left);
      timeout_ = hello.timeout;
    }
  }

  const std::vector<int>& absent() const { return absent_; }
  const Deadline& deadline() const { return deadline_; }
  // The timeout of the rank whose deadline is the earliest.
  double timeout() const { return timeout_; }

 private:
  int size_;
  double timeout_;
  Deadline deadline_;
  std::vector<int> absent_;
};

}  // namespace shardwise
