// The communicator's connection, calls and argument checks. Splitting is in split.cpp.
#include "comm/communicator.hpp"

#include <set>

#include "comm/gpu_transport.hpp"
#include "comm/multinode/multinode_transport.hpp"
#include "comm/multinode/topology.hpp"
#include "comm/nccl/memory.hpp"
#include "comm/shm/header.hpp"
#include "comm/shm/shm_transport.hpp"
#include "comm/single_rank_transport.hpp"
#include "core/hash.hpp"
#include "core/log.hpp"

namespace shardwise {
namespace {

std::atomic<uint64_t> calls_in_process = 0;

// Describes a call for the watchdog.
Watchdog::Call watched(const std::string& label) { return {.name = label}; }
Watchdog::Call watched(const Collective& call) { return {.name = call.name()}; }
Watchdog::Call watched(const Exchange& exchange) {
  std::vector<int> peers(exchange.transfers.size());
  std::ranges::transform(exchange.transfers, peers.begin(), &Transfer::peer);
  return {.name = exchange.describe(), .peers = std::move(peers)};
}

}  // namespace

uint64_t Communicator::calls_outside_engines() { return calls_in_process; }

size_t transport_bytes(DeviceKind device, bool is_p2p, int ranks, size_t narrow_count) {
  if (ranks == 1) return 0;
  if (device == DeviceKind::kHost) return sizeof(shm::RankSlot);
  if (is_p2p) return kGpuStagingBytes;
  const nccl::WideningSizes widening(narrow_count, ranks);
  return kGpuStagingBytes + nccl::connection_bytes(ranks, Workload::kEngine) +
         widening.chunk_bytes + widening.sum_bytes;
}

Communicator::Communicator(Membership membership, std::shared_ptr<Kernels> kernels)
    : membership_(std::move(membership)),
      kernels_(std::move(kernels)),
      last_call_(device().make_event(EventKind::kLasting)) {
  if (size() == 1) {
    transport_ = std::make_shared<SingleRankTransport>(device());
  } else {
    connect();
  }
  if (!device().has_host_memory()) at_exit_.emplace([this](int status) { finish_at_exit(status); });
}

void Communicator::connect() {
  const bool on_host = device().kind() == DeviceKind::kHost;
  const std::shared_ptr<Kernels> host = on_host ? kernels_ : open_kernels({.threads = 1});
  const multinode::Topology* topology = membership_.topology.get();
  if (topology != nullptr) membership_.machines = &topology->machines;
  transport_ = host_transport_ =
      topology == nullptr
          ? shm::connect(membership_, static_cast<HostDevice&>(host->device()).pool())
          : multinode::connect(membership_, host,
                               on_host ? multinode::Load::kBulk : multinode::Load::kControl);
  membership_.check_joining = nullptr;
  host_transport_->count_in(progress_.emplace(membership_, health()));
  if (!on_host) {
    connect_gpus();
    watchdog_ = std::make_unique<Watchdog>(membership_, *host_transport_, *transport_, device());
    if (membership_.workload == Workload::kAny) messenger()->use_gpu(device(), *transport_);
  }
  const char* wire = topology == nullptr ? "shm" : topology->wire ? topology->wire->name() : "tcp";
  log(LogLevel::kInfo, cat("rank ", rank(), " of ", size(), " is on ", device().name(), ", over ",
                           on_host   ? wire
                           : is_p2p_ ? "p2p"
                                     : "nccl",
                           ", with ", local_size(), " on its machine"));
}

// Connects the GPUs. All ranks try p2p if it is chosen, and fall back to NCCL together.
void Communicator::connect_gpus() {
  const std::string asked = asked_transport();
  const bool requires_p2p = asked == "p2p";
  const std::string label =
      cat("sw_comm_create on CUDA", membership_.workload == Workload::kLight ? ", lightweight" : "",
          requires_p2p || asked == "nccl" ? cat(" with SHARDWISE_TRANSPORT=", asked) : "");
  const std::vector<uint64_t> gpus = share(fingerprint(device().identity()), label);
  const bool share_a_gpu = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  // NCCL is large, and is not loaded for a job that will not use it.
  const uint8_t lacks_nccl = !requires_p2p && !share_a_gpu && !has_nccl();
  const bool all_have_nccl = std::ranges::max(share(lacks_nccl, label)) == 0;
  const HostLink link{*host_transport_, host_transport_->health()};

  if (choose_gpu_transport(asked, share_a_gpu, all_have_nccl).tries_p2p) {
    try {
      require(membership_.topology == nullptr, "the ranks are on several machines");
      require(size() <= kMaxP2pRanks, size(), " ranks are past its limit of ", kMaxP2pRanks);
      all_or_none(label, [&] {
        SW_MODULE_FUNCTION("cuda", shardwise_connect_p2p)(membership_, link, device(), transport_);
      });
      is_p2p_ = true;
      return;
    } catch (const Error& error) {
      transport_ = host_transport_;
      link.health.check();
      const std::string message = cat("the p2p transport cannot be used: ", error.what());
      if (requires_p2p) fail(Status::kUnavailable, message);
      log(LogLevel::kError, cat(message, ". Trying NCCL."));
    }
  }
  all_or_none(label, [] { nccl_version(); });
  SW_MODULE_FUNCTION("cuda", shardwise_connect_nccl)(membership_, link, kernels(), transport_);
  run_on_host(barrier(label));  // No rank may leave while another is still connecting.
}

int Communicator::local_size() const {
  if (membership_.topology == nullptr) return size();
  return static_cast<int>(membership_.topology->machines.local_peers(rank()).size());
}

// An error of the wait is ignored: a call that has failed no longer uses the communicator either.
Communicator::~Communicator() {
  despite_errors([this] { wait(); });
  if (size() > 1) despite_errors([this] { messenger()->close(); });
}

// Waits at exit for the queued calls. CUDA would drop them, and the peers would then fail in calls
// that this rank has made. A program that exits with an error fails its peers instead of waiting
// for them. Either way the threads stop, since they must not outlive CUDA.
void Communicator::finish_at_exit(int status) {
  despite_errors([&] {
    if (status == 0) return wait();
    if (!watchdog_ || last_call_->wait(0)) return;
    host_transport_->health().fail_all(
        Status::kPeer, cat("rank ", rank(), " exited with status ", status, " during a call"));
    transport_->abort();
  });
  if (!watchdog_) return;
  messenger()->finish(status == 0 ? HUGE_VAL : 0);
  watchdog_->stop();
}

void Communicator::abort() {
  check_origin();
  if (size() > 1) host_transport_->health().fail_all(Status::kPeer, describe_abort(rank()));
  transport_->abort();
}

void Communicator::check_origin() const {
  if (!is_inherited() || size() == 1) return;
  fail(Status::kOrder, "this communicator belongs to the process that this one was forked from");
}

void Communicator::check_no_open_group() const {
  if (!has_open_group_) return;
  fail(Status::kOrder, "rank ", rank(), " has called sw_group_start, and this call cannot be part ",
       "of a group. Call sw_group_end first.");
}

// Runs `call`, which queues work on `stream`, after the communicator's previous call on any stream.
// `described` is the Collective, the Exchange or the label that the ranks compare.
template <class Described, class Call>
void Communicator::enqueue(const Described& described, Stream stream, const Call& call) {
  check_origin();
  check_no_open_group();
  device().check(stream);
  check();
  if (watchdog_) watchdog_->compare(described);
  if (membership_.workload != Workload::kEngine) {
    calls_in_process.fetch_add(1, std::memory_order_relaxed);
  }
  last_call_->hold(stream);
  if (watchdog_) {
    watchdog_->watch(watched(described), stream, call);
  } else {
    call();
  }
  last_call_->record(stream);
}

void Communicator::run(const Collective& call, Stream stream) {
  validate(call);
  enqueue(call, stream, [&] { transport_->run(call, stream); });
}

void Communicator::exchange(const Exchange& exchange, Stream stream) {
  validate(exchange);
  const std::vector<LocalCopy> copies = match_own_transfers(exchange, rank());
  Exchange remote = exchange;
  std::erase_if(remote.transfers, [this](const Transfer& each) { return each.peer == rank(); });
  enqueue(remote, stream, [&] {
    transport_->exchange(remote, stream);
    for (const auto& [from, to] : copies) device().copy(to.data, from.data, to.bytes(), stream);
  });
}

messages::RequestPtr Communicator::post(const Transfer& transfer, int64_t tag, Stream stream) {
  check_origin();
  validate(transfer);
  require(tag >= 0, "the tag of ", transfer.describe(), " on rank ", rank(), " is ", tag,
          ", but must not be negative");
  require(transfer.peer != rank(), "rank ", rank(),
          " can send to itself only with sw_send_recv or in a group");
  device().check(stream);
  require(device().capture_of(stream) == 0,
          "a tagged message cannot be captured in a graph: use sw_send and sw_recv in a group");
  const bool on_gpu = !device().has_host_memory();
  if (on_gpu && membership_.workload != Workload::kAny) {
    fail(Status::kUnavailable, "a lightweight communicator on a GPU has no tagged messages");
  }
  auto request = std::make_shared<messages::Request>(messages::Request{transfer, tag});
  if (on_gpu) {
    request->path = transfer.buffer.count > 0 ? messages::Path::kGpu : messages::Path::kNoData;
  }
  if (on_gpu || stream.handle != nullptr) {
    request->event = device().make_event();
    request->event->record(stream);
  }
  messenger()->post(request);
  return request;
}

// Over NCCL this broadcasts, which needs only the ring. A send would connect the two ranks, which
// takes memory.
void Communicator::deliver(Buffer buffer, int from, int to, const std::string& label,
                           Stream stream) {
  if (has_local_windows()) return run(broadcast_in_place(buffer, from, label), stream);
  if (rank() == from) exchange({{Transfer::send(buffer, to)}}, stream);
  if (rank() == to) exchange({{Transfer::receive(buffer, from)}}, stream);
}

void Communicator::gather(std::span<const Collective> calls, Stream stream) {
  for (const Collective& call : calls) validate(call);
  enqueue(calls.front(), stream, [&] { transport_->gather(calls, stream); });
}

void Communicator::gather_in_place(Buffer whole, const std::string& label, Stream stream) {
  const Collective call = all_gather_in_place(whole, rank(), size(), label);
  maps_peers() || call.count == 0 ? run(call, stream) : gather({&call, 1}, stream);
}

void Communicator::agree(const std::string& label, Stream stream) {
  if (device().capture_of(stream) != 0) {  // Nothing needs to be captured in a graph.
    if (watchdog_) watchdog_->compare(label);
    return;
  }
  enqueue(label, stream, [&] { transport_->agree(label, stream); });
}

void Communicator::run_on_host(const Collective& call) {
  check_origin();
  check_no_open_group();
  if (watchdog_) watchdog_->finish_comparisons();
  if (device().kind() == DeviceKind::kHost) wait();
  if (size() > 1) return host_transport_->run(call, {});
  if (call.recv != call.send) {
    std::copy_n(static_cast<const char*>(call.send), call.bytes(), static_cast<char*>(call.recv));
  }
}

std::string Communicator::text_from(int root, std::string text, const std::string& label) {
  text.resize(share(text.size(), label)[root]);
  run_on_host(broadcast_in_place({text.data(), text.size(), Dtype::kU8}, root, label));
  return text;
}

void Communicator::all_or_none(const std::string& label, const std::function<void()>& attempt) {
  Error own(Status{}, "");
  try {
    attempt();
  } catch (const std::exception&) {
    own = as_error(std::current_exception());
  }
  const std::vector<Status> outcomes = share(own.status(), label);
  const auto succeeded = std::count(outcomes.begin(), outcomes.end(), Status{});
  for (int other = 0; other < size(); ++other) {
    if (outcomes[other] == Status{}) continue;
    fail(outcomes[other], succeeded > 0 ? cat("on rank ", other, ", ") : "",
         text_from(other, own.what(), label));
  }
}

const SharedMemory& Communicator::allocate(size_t bytes) {
  require(bytes <= kMaxCount, bytes, " bytes are past the limit of 2^56");
  const std::string label = cat("sw_comm_alloc(", bytes, " bytes)");
  wait();
  run_on_host(barrier(label));

  Memory memory;
  try {
    all_or_none(label, [&] { memory = transport_->allocate(std::max<size_t>(bytes, 1)); });
  } catch (const Error&) {
    if (memory.data() != nullptr) transport_->discard(memory.data());
    throw;
  }
  const SharedMemory shared(std::move(memory));
  return (allocations_[shared.data()] = {shared, ++allocation_count_}).memory;
}

void Communicator::free(void* memory) {
  const auto entry = allocations_.find(memory);
  require(entry != allocations_.end(),
          "this pointer is not from sw_comm_alloc on this communicator, or was freed already");
  wait();
  run_on_host(barrier(cat("sw_comm_free(allocation ", entry->second.number, ")")));
  transport_->discard(entry->second.memory.data());
  allocations_.erase(entry);
}

void Communicator::with_sources(Buffer flat, const std::string& label, Stream stream,
                                const WindowUser& use) {
  enqueue(label, stream, [&] {
    use(transport_->open_sources(flat, label, stream));
    transport_->close_sources(stream);
  });
}

void Communicator::with_destinations(Buffer flat, const std::string& label, Stream stream,
                                     const WindowUser& use) {
  enqueue(label, stream, [&] {
    use(transport_->open_destinations(flat, label, stream));
    transport_->close_destinations(flat, label, stream);
  });
}

void Communicator::wait(Event& event, std::initializer_list<Communicator*> comms) {
  for (Communicator* comm : comms) comm->check_origin();
  std::exception_ptr fault;
  try {
    // This wait needs no deadline: each call has one of its own, or the watchdog's.
    wait_for_own_thread([&](double seconds) { return event.wait(seconds); });
  } catch (const Error&) {
    // Mismatched calls can crash a GPU. Their error says more, so it is looked for first.
    fault = std::current_exception();
  }
  for (Communicator* comm : comms) {
    if (comm->watchdog_) comm->watchdog_->finish_comparisons();
    comm->check();
  }
  if (fault) std::rethrow_exception(fault);
}

void Communicator::validate(const Collective& call) const {
  const Pattern& pattern = call.pattern();
  require(call.root >= 0 && call.root < size(), "root ", call.root, " is not one of the ", size(),
          " ranks");
  require(!is_bitwise(call.op) || !is_float(call.dtype), "the bitwise operation ", name_of(call.op),
          " is not defined for ", name_of(call.dtype));
  require(call.op != Op::kAvg || call.dtype != Dtype::kBool, "an average is not defined for bool");
  const size_t whole = times(call.count, pattern.sliced_send || pattern.sliced_recv ? size() : 1);
  const ConstBuffer send{call.send, pattern.sliced_send ? whole : call.count, call.dtype};
  const ConstBuffer recv{call.recv, pattern.sliced_recv ? whole : call.count, call.dtype};
  if (call.sends(rank())) device().check(send, "send");
  if (call.receives(rank())) device().check(recv, "recv");
  if (!call.sends(rank()) || !call.receives(rank()) || !overlap(send, recv)) return;

  const auto own_part = [&](ConstBuffer buffer, ConstBuffer other) {
    return buffer.slice(buffer.count > other.count ? rank() * call.count : 0, 0).data;
  };
  require(own_part(send, recv) == own_part(recv, send), "send and recv of ", pattern.name,
          " overlap, but are not in place, where ",
          send.count == recv.count ? "they are equal"
                                   : "the smaller is this rank's slice of the larger");
}

void Communicator::validate(const Transfer& transfer) const {
  require(transfer.peer >= 0 && transfer.peer < size(), "peer ", transfer.peer,
          " is not one of the ", size(), " ranks");
  device().check(transfer.buffer, transfer.is_send ? "send" : "recv");
}

void Communicator::validate(const Exchange& exchange) const {
  for (const Transfer& transfer : exchange.transfers) validate(transfer);
  check_no_overlap(exchange, rank());
}

}  // namespace shardwise
