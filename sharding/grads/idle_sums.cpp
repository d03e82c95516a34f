#include "sharding/grads/idle_sums.hpp"

#include <atomic>

#include "core/host/host_stream.hpp"
#include "core/host/pages.hpp"

namespace shardwise {

IdleSums::IdleSums(EngineContext& context, IdlePages& pages, Buffer sums)
    : ctx_(context), pages_(pages) {
  Communicator& shards = ctx_.mesh.shards();
  if (!pages_.is_on() || !shards.maps_peers() || shards.size() < ctx_.layout.ranks()) return;
  sums_ = sums;
  if (sums_.count >= kHugePage) note_ = shared(shards)(sizeof(uint64_t));
}

void IdleSums::note_done() {
  if (note_.data() == nullptr) return;
  const bool wants = pages_.are_wanted();
  if (wants) pages_.note_given_back(sums_);
  submit(ctx_.mesh.stream(), [this, version = version_, wants] {
    const Communicator& shards = ctx_.mesh.shards();
    const auto note_of = [&](int rank) {
      return std::atomic_ref(*reinterpret_cast<uint64_t*>(shards.counterpart(note_.data(), rank)));
    };
    note_of(shards.rank()) = 2 * version + (wants ? 1 : 0);
    for (int rank = 0; rank < shards.size(); ++rank) {
      if (note_of(rank) / 2 != version) return;
    }
    for (int rank = 0; rank < shards.size(); ++rank) {
      if (note_of(rank) % 2 == 0) continue;
      give_back_shared_pages(huge_pages_in({shards.counterpart(sums_.data, rank), sums_.count}));
    }
  });
}

}  // namespace shardwise
