// A rank's last calls, kept where the others can read them even after it has died.
#pragma once

#include <atomic>

#include "comm/collective.hpp"

namespace shardwise::shm {

class History {
 public:
  // Records a call of the owning rank. `number` is a collective's, or 0 for a send or a receive.
  void add(uint64_t number, const Signature& signature, std::string_view label) {
    const uint64_t count = count_.load(std::memory_order_relaxed);
    Entry& entry = entries_[count % entries_.size()];
    entry.number = number;
    entry.signature = signature;
    entry.label[label.copy(entry.label.data(), entry.label.size() - 1)] = '\0';
    if (number > 0) collectives_.store(number, std::memory_order_relaxed);
    count_.store(count + 1, std::memory_order_release);
  }

  // How many collectives the rank has begun.
  uint64_t collectives() const { return collectives_; }

  // Returns a line for each call, except the oldest, which its rank may be overwriting.
  std::string describe() const {
    const uint64_t count = count_.load(std::memory_order_acquire);
    std::string lines = count == 0 ? "\n    none" : "";
    for (uint64_t i = count - std::min(count, entries_.size() - 1); i < count; ++i) {
      const Entry entry = entries_[i % entries_.size()];
      lines += cat("\n    ", entry.number > 0 ? cat("collective ", entry.number, ", ") : "",
                   entry.label[0] != '\0' ? entry.label.data() : entry.signature.describe());
    }
    return lines;
  }

 private:
  struct Entry {
    uint64_t number;
    Signature signature;
    std::array<char, 104> label;
  };

  std::atomic<uint64_t> count_;
  std::atomic<uint64_t> collectives_;
  std::array<Entry, 8> entries_;
};

}  // namespace shardwise::shm
