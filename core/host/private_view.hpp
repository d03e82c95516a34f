// A copy-on-write mapping of shared memory.
//
// It shows the shared memory as that changes, and takes no memory of its own. A write through it
// reaches no other process: the system first replaces that page by a private copy, which then stays
// as it is. The process's page table tells which pages those are, without a read of the data.
#pragma once

#include "core/device.hpp"
#include "core/host/descriptor.hpp"

namespace shardwise {

class PrivateView {
 public:
  // Whether a view is free of charge. `ulimit -d`, `ulimit -v` and strict overcommit count all of
  // it, as if every page had been written to, and would leave the program that much less.
  static bool is_free();

  // `mapping` was made with MAP_PRIVATE. It throws if the system does not show this process its
  // page table, as in some sandboxes.
  explicit PrivateView(Memory mapping);

  std::byte* data() const { return mapping_.data(); }
  bool contains(const void* data) const {
    return overlap({data, 1}, {mapping_.data(), mapping_.bytes()});
  }

  // These three cover every page that has a part of the range. Any thread may call them.
  // Whether any may be a private copy. If not, the range equals the shared memory.
  bool may_differ(ConstBuffer range) const;
  // Drops the private copies, so that the range shows the shared memory again.
  void reset(ConstBuffer range) const;
  // Makes private copies, so that the range keeps its values until a `reset`.
  void detach(ConstBuffer range) const;

 private:
  Buffer pages_of(ConstBuffer range) const;

  Memory mapping_;
  Descriptor page_table_;
};

}  // namespace shardwise
