// Puts the control plane and the collectives behind the Transport interface.
#include "comm/multinode/multinode_transport.hpp"

#include "comm/multinode/collectives.hpp"

namespace shardwise::multinode {
namespace {

// This transport's windows are local memory. It sums the sources when their window opens, and sends
// the destinations when theirs closes.
class MultinodeTransport final : public HostTransport {
 public:
  MultinodeTransport(const Membership& membership, std::shared_ptr<Kernels> kernels,
                     size_t round_bytes)
      : HostTransport(membership.rank),
        rank_(membership.rank),
        size_(membership.size),
        round_bytes_(std::max(round_bytes, size_ * 2 * sizeof(shm::CallSignature))),
        kernels_(std::move(kernels)),
        control_(membership, round_bytes_),
        collectives_(control_, *kernels_, rank_, round_bytes_) {
    // No rank may leave until all have started their services.
    run_now(barrier("sw_comm_create"));
  }

  HealthMonitor& health() override { return control_; }
  void check() override { control_.check(); }

  Memory allocate(size_t bytes) override { return kernels_->device().allocate(bytes); }

  void reserve_sources(size_t count) override { sums_ = allocate(count / size_ * sizeof(float)); }

  PeerBuffers open_sources(Buffer flat, const std::string& label, Stream stream) override {
    const size_t count = flat.count / size_;
    void* sum = flat.dtype == Dtype::kF32 ? flat.slice(rank_ * count, count).data : sums_.data();
    const Collective call{
        {.kind = Kind::kReduceScatter, .dtype = flat.dtype, .op = Op::kSum, .count = count},
        flat.data,
        sum,
        label};
    queue(stream,
          [this, call] { fail_all_on_error([&] { collectives_.run(call, Dtype::kF32); }); });
    return {{sum}, Dtype::kF32};
  }

  void close_destinations(Buffer flat, const std::string& label, Stream stream) override {
    run(all_gather_in_place(flat, rank_, size_, label), stream);
  }

  // Counts the queue's outbox and inbox, the two halves of the staging buffer, and the scratch.
  size_t bytes_for_machines() const override {
    const bool has_staging = control_.machines().local_peers(rank_).size() > 1;
    return (has_staging ? 4 : 2) * round_bytes_ + round_bytes_ / size_ + sums_.bytes();
  }

 private:
  void run_now(const Collective& call) override {
    fail_all_on_error([&] { collectives_.run(call, call.dtype); });
  }

  void exchange_now(const Exchange& exchange) override {
    fail_all_on_error([&] { send_and_receive(control_, exchange, rank_, round_bytes_); });
  }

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
  size_t round_bytes_;
  std::shared_ptr<Kernels> kernels_;
  ControlPlane control_;
  Collectives collectives_;
  Memory sums_;
};

}  // namespace

std::shared_ptr<HostTransport> connect(const Membership& membership,
                                       std::shared_ptr<Kernels> kernels, size_t round_bytes) {
  return std::make_shared<MultinodeTransport>(membership, std::move(kernels), round_bytes);
}

}  // namespace shardwise::multinode
