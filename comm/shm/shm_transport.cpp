#include "comm/shm/shm_transport.hpp"

#include "comm/shm/collectives.hpp"
#include "core/host/host_stream.hpp"

namespace shardwise::shm {
namespace {

// Its windows are the peers' own memory, and each of their four fences is a barrier.
class ShmTransport final : public Transport {
 public:
  ShmTransport(const Membership& membership, std::shared_ptr<ThreadPool> pool)
      : group_(membership), collectives_(group_, std::move(pool)) {}

  Roster& roster() { return group_; }

  void run(const Collective& call, Stream stream) override {
    if (stream.handle == nullptr) return collectives_.run(call);
    queue(stream, [this, call] { collectives_.run(call); });
  }

  void exchange(const Exchange& exchange, Stream stream) override {
    if (stream.handle == nullptr) return send_and_receive(group_, exchange);
    queue(stream, [this, exchange] { send_and_receive(group_, exchange); });
  }

  void agree(const std::string& label, Stream stream) override { run(barrier(label), stream); }

  Memory allocate(size_t bytes) override {
    return {Owner(group_.heap().allocate(bytes), [](void* /*part*/) {}), bytes};
  }
  void discard(const Memory& memory) override { group_.heap().discard(memory.data()); }

  Flats open_sources(Buffer flat, const std::string& label, Stream stream) override {
    run(barrier(label), stream);  // Every rank's values are ready.
    return own_slice_everywhere(flat);
  }

  void close_sources(Stream stream) override {
    run(barrier("the end of a reduction"), stream);  // Every rank has read ours.
  }

  Flats open_destinations(Buffer flat, const std::string& label, Stream stream) override {
    run(barrier(label), stream);  // Every rank is done with the old values.
    Flats peers = own_slice_everywhere(flat);
    peers.data.erase(peers.data.begin() + group_.rank());
    return peers;
  }

  void close_destinations(Buffer /*flat*/, Stream stream) override {
    run(barrier("the end of a publication"), stream);  // Every rank's writes have landed.
  }

  void check() override { group_.check(); }

 private:
  // A rank that skipped a call would pair its next one with the wrong call of the others.
  void queue(Stream stream, HostStream::Work work) {
    HostStream::from(stream).push(std::move(work), [this](const std::exception_ptr& cause) {
      const Error error = as_error(cause);
      group_.fail_all(error.is_fatal() ? error.status() : Status::kSystem,
                      cat("rank ", group_.rank(), " skipped a call, because earlier work on ",
                          "its stream failed: ", error.what()));
    });
  }

  Flats own_slice_everywhere(Buffer flat) {
    const void* slice = flat.slice(flat.count / group_.size() * group_.rank(), 0).data;
    Flats slices{{}, flat.dtype};
    for (int rank = 0; rank < group_.size(); ++rank) {
      slices.data.push_back(group_.heap().counterpart(slice, rank));
    }
    return slices;
  }

  Group group_;
  Collectives collectives_;
};

}  // namespace

HostLink connect(const Membership& membership, std::shared_ptr<ThreadPool> pool) {
  const auto transport = std::make_shared<ShmTransport>(membership, std::move(pool));
  return {transport, &transport->roster()};
}

}  // namespace shardwise::shm
