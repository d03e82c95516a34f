// The communicator: a group of ranks on one kind of device. It chooses a transport, checks each
// call, keeps the calls in order across streams, and hands them to the transport.
#pragma once

#include <map>

#include "comm/watchdog.hpp"
#include "core/host/at_exit.hpp"
#include "core/host/fork.hpp"

namespace shardwise {

class Communicator {
 public:
  // Connects to the other ranks. Collective.
  Communicator(Membership membership, std::shared_ptr<Kernels> kernels);
  ~Communicator();

  int rank() const { return membership_.rank; }
  int size() const { return membership_.size; }
  // How many of the ranks are on this machine.
  int local_size() const;
  const Membership& membership() const { return membership_; }
  // Whether this is a forked child of the process that made it, which must neither use nor free it.
  bool is_inherited() const { return origin_.is_inherited(); }
  Kernels& kernels() const { return *kernels_; }
  Device& device() const { return kernels_->device(); }

  void run(const Collective& call, Stream stream);
  void exchange(const Exchange& exchange, Stream stream);
  // These throw kArgument if a call is wrong, as `run` and `exchange` do. A send to this rank
  // itself passes, since its receive may come later in a group.
  void validate(const Collective& call) const;
  void validate(const Exchange& exchange) const;
  // While a CallGroup is open, any call that reaches the communicator would overtake it, and
  // throws.
  void set_open_group(bool is_open) { has_open_group_ = is_open; }
  void check_no_open_group() const;

  // Posts a tagged message, which starts after the work that is now on `stream`, and is not in
  // order with the other calls. Any thread may call it at any time. The request belongs to
  // `messenger`, which may outlive the communicator.
  messages::RequestPtr post(const Transfer& transfer, int64_t tag, Stream stream);
  const std::shared_ptr<messages::Messenger>& messenger() const {
    return host_transport_->messenger();
  }

  // Collective. Copies `buffer` from one rank to another. On the rest it may be overwritten.
  void deliver(Buffer buffer, int from, int to, const std::string& label, Stream stream);
  // Runs several all-gathers, as Transport::gather. There is at least one call, and none is empty.
  void gather(std::span<const Collective> calls, Stream stream);
  // An all-gather of any memory of the device, which between machines takes two levels.
  void gather_in_place(Buffer whole, const std::string& label, Stream stream);
  // Checks that all ranks have reached a call with this label, if that costs the stream nothing.
  void agree(const std::string& label, Stream stream);

  // The calls from here to `free` are collective and blocking.

  // Runs a collective on host memory, whatever the device. It does not wait for a GPU, and neither
  // do `share`, `text_from` and `all_or_none`, which are built on it.
  void run_on_host(const Collective& call);
  // Returns every rank's `own`, by rank.
  template <class T>
  std::vector<T> share(const T& own, std::string label) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(size(), own);
    run_on_host(all_gather_in_place({all.data(), sizeof(T) * size(), Dtype::kU8}, rank(), size(),
                                    std::move(label)));
    return all;
  }
  // Returns the root's `text`.
  std::string text_from(int root, std::string text, const std::string& label);
  // Runs `attempt`. If it throws on any rank, this throws on all, with the lowest such rank's
  // error.
  void all_or_none(const std::string& label, const std::function<void()>& attempt);
  // Makes a communicator of the ranks that pass the same color, ordered by key. Returns null for a
  // negative color.
  template <class Derived = Communicator>
  std::unique_ptr<Derived> split(int color, int key, Workload workload,
                                 Codec compress = Codec::kNone) {
    Membership part = agree_on_split(color, key);
    part.workload = workload;
    part.compress = compress;
    return color < 0 ? nullptr : std::make_unique<Derived>(std::move(part), kernels_);
  }
  // Makes a communicator of all the ranks on the host, whatever the device.
  std::unique_ptr<Communicator> split_on_host(int key) {
    return std::make_unique<Communicator>(agree_on_split(0, key), open_kernels({.threads = 1}));
  }
  // Allocates and frees memory that the peers may be able to address, as sw_comm_alloc.
  const SharedMemory& allocate(size_t bytes);
  void free(void* memory);

  // As Transport's.
  bool maps_peers() const { return transport_->maps_peers(); }
  std::byte* counterpart(const void* data, int rank) const {
    return transport_->counterpart(data, rank);
  }
  Memory map_privately(const void* data) const { return transport_->map_privately(data); }

  // Windows are described in transport.hpp. `with_sources` and `with_destinations` open one, call
  // `use`, which queues a kernel on `stream`, and close it.
  using WindowUser = std::function<void(const PeerBuffers&)>;
  bool has_local_windows() const { return transport_->has_local_windows(); }
  void reserve_sources(size_t count) { transport_->reserve_sources(count); }
  void reserve_addends(size_t count) { transport_->reserve_addends(count); }
  void with_sources(Buffer flat, const std::string& label, Stream stream, const WindowUser& use);
  void with_destinations(Buffer flat, const std::string& label, Stream stream,
                         const WindowUser& use);

  size_t bytes_for_machines() const { return transport_->bytes_for_machines(); }
  bool is_p2p() const { return is_p2p_; }
  double timeout() const { return membership_.timeout; }
  // How many calls have been queued on those communicators of the process that are no engine's.
  static uint64_t calls_outside_engines();
  // These two need more than one rank.
  HealthMonitor& health() const { return host_transport_->health(); }
  const CallProgress& progress() const { return *progress_; }

  void check() { transport_->check(); }
  // Fails the communicator on all ranks. Any thread may call it at any time.
  void abort();
  // Waits for all calls that this rank has made so far.
  void wait() { wait(*last_call_, {this}); }
  // Waits for an event that depends on the calls of `comms`. If one of them has failed, this throws
  // once the work before the event has ended.
  static void wait(Event& event, std::initializer_list<Communicator*> comms);

 private:
  struct Allocation {
    SharedMemory memory;
    size_t number;
  };

  void connect();
  void connect_gpus();
  void finish_at_exit(int status);
  // Agrees with the other ranks on a split, and returns this rank's place in its new group.
  Membership agree_on_split(int color, int key);
  void validate(const Transfer& transfer) const;
  void check_origin() const;
  template <class Described, class Call>
  void enqueue(const Described& described, Stream stream, const Call& call);

  Origin origin_;
  Membership membership_;
  std::shared_ptr<Kernels> kernels_;
  std::shared_ptr<HostTransport> host_transport_;
  std::optional<CallProgress> progress_;
  std::shared_ptr<Transport> transport_;
  // Null on the host, whose transports notice failures themselves.
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Event> last_call_;
  std::map<void*, Allocation> allocations_;
  size_t allocation_count_ = 0;
  bool is_p2p_ = false;
  bool has_open_group_ = false;
  // Set only on a GPU, where queued work must finish before the process exits.
  std::optional<AtExit> at_exit_;
};

// Returns the device memory that a rank's transport takes for one of an engine's communicators, if
// its largest window of sources on a 16-bit buffer has `narrow_count` elements.
size_t transport_bytes(DeviceKind device, bool is_p2p, int ranks, size_t narrow_count = 0);

}  // namespace shardwise
