// Puts the control plane and the collectives behind the Transport interface.
#include "comm/multinode/multinode_transport.hpp"

#include <bit>

#include "comm/multinode/collectives.hpp"
#include "comm/multinode/wire_link.hpp"

namespace shardwise::multinode {
namespace {

// Returns the bytes that a round has for each peer. With few ranks a part is small enough to stay
// in the cache from the copy to the send. With many it shrinks, to bound the memory, but never so
// far that a message costs more than its bytes.
size_t choose_part_bytes(int ranks, Load load) {
  const size_t bulk = std::clamp<size_t>((size_t{1} << 20) / ranks, 32 << 10, 128 << 10);
  return std::bit_floor(load == Load::kBulk ? bulk : bulk / 16);
}

// This transport's windows are local memory. It sums the sources when their window opens, and sends
// the destinations when theirs closes.
class MultinodeTransport final : public HostTransport {
 public:
  MultinodeTransport(const Membership& membership, std::shared_ptr<Kernels> kernels, Load load)
      : HostTransport(membership.rank),
        rank_(membership.rank),
        size_(membership.size),
        compress_(membership.compress),
        part_bytes_(choose_part_bytes(size_, load)),
        kernels_(std::move(kernels)),
        control_(membership, Collectives::box_bytes(membership.topology->machines, part_bytes_),
                 WireLink::box_bytes(size_, part_bytes_)),
        collectives_(control_, *kernels_, rank_, part_bytes_) {
    open_messenger(size_, control_, std::make_unique<WireLink>(control_, rank_, part_bytes_));
    // No rank may leave until all have started their services.
    run_now(barrier("sw_comm_create"));
  }

  HealthMonitor& health() override { return control_; }
  void check() override { control_.check(); }

  Memory allocate(size_t bytes) override { return kernels_->device().allocate(bytes); }

  void reserve_sources(size_t count) override { sums_ = allocate(count / size_ * sizeof(float)); }

  void reserve_addends(size_t count) override {
    addends_ = EncodedRows::shaped(control_.machines().count() - 1, count / size_, compress_);
    addend_memory_ = allocate(addends_.bytes());
    addends_.data = addend_memory_.data();
  }

  PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) override {
    const size_t count = flat.count / size_;
    void* sum = flat.dtype == Dtype::kF32 ? flat.slice(rank_ * count, count).data : sums_.data();
    const Collective call{
        {.kind = Kind::kReduceScatter, .dtype = flat.dtype, .op = Op::kSum, .count = count},
        flat.data,
        sum,
        label};
    queue(stream, [this, call] {
      fail_all_on_error([&] { collectives_.run(call, Dtype::kF32, addends_); });
    });
    return {.data = {sum}, .dtype = Dtype::kF32, .addends = addends_};
  }

  void close_destinations(Buffer flat, const std::string& label, Stream stream) override {
    run(all_gather_in_place(flat, rank_, size_, label), stream);
  }

  size_t bytes_for_machines() const override {
    const size_t boxes = 2 * Collectives::box_bytes(control_.machines(), part_bytes_);
    return boxes + collectives_.bytes() + sums_.bytes() + addend_memory_.bytes();
  }

 private:
  void run_now(const Collective& call) override {
    fail_all_on_error([&] { collectives_.run(call, call.dtype); });
  }

  void begin(const Exchange& exchange) override { control_.group().begin(exchange); }

  // Runs `call`. An error midway leaves the ranks out of step, so it fails them all.
  template <class Call>
  void fail_all_on_error(const Call& call) {
    try {
      call();
    } catch (const std::exception&) {
      control_.check();
      const Error error = as_error(std::current_exception());
      control_.raise(error.is_fatal() ? error.status() : Status::kSystem, error.what());
    }
  }

  int rank_;
  int size_;
  Codec compress_;
  size_t part_bytes_;
  std::shared_ptr<Kernels> kernels_;
  ControlPlane control_;
  Collectives collectives_;
  Memory sums_;
  // With compression, the other machines' sums of this rank's slice.
  Memory addend_memory_;
  EncodedRows addends_;
};

}  // namespace

std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<Kernels> kernels, Load load) {
  return std::make_shared<MultinodeTransport>(membership, std::move(kernels), load);
}

}  // namespace shardwise::multinode
