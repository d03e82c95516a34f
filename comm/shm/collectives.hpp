// The collectives over shared memory. Each call takes one of three paths:
//
//   staged   The ranks copy through their mailboxes. It works on any memory, in two copies.
//   direct   The ranks read each other's sw_comm_alloc memory, with no copy in between.
//   remote   The kernel copies from the peers' ordinary memory. It is for large calls that do not
//            reduce, where the system allows it.
//
// Every reduction combines the ranks in order, so all paths give the same bits.
#pragma once

#include "comm/shm/group.hpp"
#include "kernels/host/host_kernels.hpp"

namespace shardwise::shm {

class Collectives {
 public:
  Collectives(Group& group, std::shared_ptr<ThreadPool> pool)
      : group_(group),
        pool_(std::move(pool)),
        rank_(group.rank()),
        size_(group.size()),
        sources_(size_),
        peer_results_(size_) {}

  void run(const Collective& call);

 private:
  void staged(const Collective& call);
  void staged_all_reduce(const Collective& call);
  bool find_shared_buffers(const Collective& call);
  void direct(const Collective& call);
  void direct_reduce(const Collective& call);
  bool may_read_remotely(const Collective& call) const;
  bool remote(const Collective& call);
  void release_buffers();
  void write_result(const Collective& call, size_t offset, size_t bytes);
  void combine(const Collective& call, std::span<void* const> results, size_t bytes);
  void copy(void* to, const void* from, size_t bytes);

  Group& group_;
  std::shared_ptr<ThreadPool> pool_;
  int rank_;
  int size_;
  // By rank: where to read its data for this rank, and its result buffer if this rank writes to it.
  std::vector<const void*> sources_;
  std::vector<void*> peer_results_;
  host::Output output_ = host::Output::kToCache;
  // Whether the system has refused any rank a remote read. If so, none is tried again.
  bool was_refused_ = false;
};

}  // namespace shardwise::shm
