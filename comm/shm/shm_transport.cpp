// The shared-memory transport. Its windows are the peers' own memory, and opening or closing one is
// a barrier.
#include "comm/shm/shm_transport.hpp"

#include "comm/shm/collectives.hpp"
#include "comm/shm/shm_link.hpp"

namespace shardwise::shm {
namespace {

class ShmTransport final : public HostTransport {
 public:
  ShmTransport(const Membership& membership, std::shared_ptr<ThreadPool> pool)
      : HostTransport(membership.rank), group_(membership), collectives_(group_, std::move(pool)) {
    open_messenger(membership.size, group_, std::make_unique<ShmLink>(group_));
  }

  HealthMonitor& health() override { return group_; }

  Memory allocate(size_t bytes) override { return group_.heap().allocate(bytes); }
  bool maps_peers() const override { return true; }
  std::byte* counterpart(const void* data, int rank) const override {
    return group_.heap().counterpart(data, rank);
  }
  Memory map_privately(const void* data) const override {
    return group_.heap().map_privately(data);
  }
  void discard(std::byte* data) override { group_.heap().discard(data); }

  PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) override {
    run(barrier(label), stream);  // Every rank's values are ready.
    const void* slice = flat.slice(flat.count / group_.size() * group_.rank(), 0).data;
    PeerBuffers slices{{}, flat.dtype};
    for (int rank = 0; rank < group_.size(); ++rank) {
      slices.data.push_back(group_.heap().counterpart(slice, rank));
    }
    return slices;
  }

  void close_sources(Stream stream) override {
    run(barrier("the end of a reduction"), stream);  // Every rank has read ours.
  }

  PeerBuffers open_destinations(Buffer flat, const std::string& label, Stream stream) override {
    // The slices are those of the sources. Here the barrier shows that no rank reads old values.
    PeerBuffers peers = open_sources(flat, label, stream);
    peers.data.erase(peers.data.begin() + group_.rank());
    return peers;
  }

  void close_destinations(Buffer /*flat*/, const std::string& /*label*/, Stream stream) override {
    run(barrier("the end of a publication"), stream);  // Every rank's writes have landed.
  }

  void check() override { group_.check(); }

 private:
  void run_now(const Collective& call) override { collectives_.run(call); }
  void begin(const Exchange& exchange) override { group_.begin(exchange); }

  Group group_;
  Collectives collectives_;
};

}  // namespace

std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<ThreadPool> pool) {
  return std::make_shared<ShmTransport>(membership, std::move(pool));
}

}  // namespace shardwise::shm
