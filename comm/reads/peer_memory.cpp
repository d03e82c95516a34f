#include "comm/reads/peer_memory.hpp"

#include "comm/multinode/topology.hpp"

namespace shardwise::reads {
namespace {

constexpr const char* kLabel = "the sharing of an engine's memory";
// How many chunks a read asks for ahead of the one that it waits for.
constexpr size_t kChunksAhead = 4;

// Arrays that a kernel walks together must not all start in the same cache set.
size_t stagger_of(size_t allocation) { return allocation % 16 * 5 * Device::kAlignment; }

// NCCL's switch for machines that claim peer access between their GPUs, and garble what crosses.
bool distrusts_peer_access() {
  const char* value = std::getenv("NCCL_P2P_DISABLE");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

// After a failure the server closes at once, since the peers have failed too.
PeerMemory::~PeerMemory() {
  mappings_.clear();
  if (!server_) return;
  despite_errors([this] {
    comm_.check();
    Server::retire(std::move(server_));
  });
}

Memory PeerMemory::allocate(size_t bytes, bool pinned) {
  Device& device = comm_.device();
  if (comm_.size() == 1) return pinned ? device.allocate_pinned(bytes) : device.allocate(bytes);
  if (comm_.maps_peers() && !pinned) {
    const size_t stagger = device.has_host_memory() ? stagger_of(regions_.size()) : 0;
    const SharedMemory memory = comm_.allocate(plus(bytes, stagger));
    // A GPU's memory ends with its process, which the server keeps alive.
    if (!device.has_host_memory()) start_server();
    Region& region = add(memory);
    for (int rank = 0; rank < comm_.size(); ++rank) {
      region.mapped[rank] = comm_.counterpart(memory.data(), rank);
    }
    return memory.part(stagger, bytes);
  }

  SharedMemory memory;
  comm_.all_or_none(kLabel, [&] {
    memory = SharedMemory(pinned ? device.allocate_pinned(bytes) : device.allocate(bytes));
  });
  start_server();
  Region& region = add(memory);
  if (!pinned) exchange_handles(region);
  return memory.part(0, bytes);
}

Memory PeerMemory::expose(const SharedMemory& memory) {
  if (comm_.size() > 1) {
    start_server();
    exchange_handles(add(memory));
  }
  return memory.part(0, memory.bytes());
}

void PeerMemory::add_part(const SharedMemory& own) {
  const std::byte* whole = own.data() - comm_.rank() * own.bytes();
  Region& region = add(own);
  for (int rank = 0; rank < comm_.size(); ++rank) region.mapped[rank] = whole + rank * own.bytes();
}

PeerMemory::Region& PeerMemory::add(const SharedMemory& memory) {
  const std::lock_guard lock(mutex_);
  Region region{memory, regions_.size(), std::vector<const std::byte*>(comm_.size())};
  region.mapped[comm_.rank()] = memory.data();
  if (server_) server_->add_region(region.number, memory);
  return regions_.emplace(memory.data(), std::move(region)).first->second;
}

void PeerMemory::exchange_handles(Region& region) {
  if (comm_.device().has_host_memory()) return;
  const bool may_map = !distrusts_peer_access();
  auto handles =
      comm_.share(may_map ? comm_.device().share(region.own.data()) : std::nullopt, kLabel);
  const Machines* machines = comm_.membership().machines;
  for (int rank = 0; rank < comm_.size(); ++rank) {
    const bool is_remote = machines != nullptr && machines->of(rank) != machines->of(comm_.rank());
    if (is_remote || rank == comm_.rank() || !may_map) handles[rank].reset();
  }
  const std::lock_guard lock(mutex_);
  region.handles = std::move(handles);
}

void PeerMemory::start_server() {
  if (server_) return;
  const net::Token random = comm_.share(net::Token::random(), kLabel)[0];
  const multinode::Topology* topology = comm_.membership().topology.get();
  std::shared_ptr<Server> server;
  comm_.all_or_none(kLabel, [&] {
    server = std::make_shared<Server>(comm_.membership(), net::Token::of_job(net::pack(random)),
                                      topology != nullptr ? topology->host : net::Address(),
                                      comm_.kernels().shared_device());
  });
  server->start(comm_.share(server->address(), kLabel));
  server_ = std::move(server);
}

bool PeerMemory::map_all(const void* own) {
  if (comm_.size() == 1 || comm_.maps_peers()) return true;
  if (comm_.local_size() < comm_.size()) return false;
  const uint8_t has_all = std::ranges::all_of(
      all_ranks(comm_.size()), [&](int rank) { return address(rank, own) != nullptr; });
  return std::ranges::min(comm_.share(has_all, kLabel)) == 1;
}

PeerMemory::Region& PeerMemory::region_of(const void* own) {
  return std::prev(regions_.upper_bound(own))->second;
}

const std::byte* PeerMemory::address(int rank, const void* own) {
  if (rank == comm_.rank()) return static_cast<const std::byte*>(own);
  const std::lock_guard lock(mutex_);
  Region& region = region_of(own);
  if (!region.handles.empty()) {
    if (const auto handle = std::exchange(region.handles[rank], std::nullopt)) {
      const Owner& mapping = mappings_.emplace_back(comm_.device().map(*handle));
      region.mapped[rank] = static_cast<const std::byte*>(mapping.get());
    }
  }
  if (region.mapped[rank] == nullptr) return nullptr;
  return region.mapped[rank] + (static_cast<const std::byte*>(own) - region.own.data());
}

void PeerMemory::read(int rank, ConstBuffer own, void* into) {
  if (own.count == 0) return;
  if (const std::byte* mapped = address(rank, own.data)) {
    return comm_.device().copy_now(into, mapped, own.bytes());
  }
  std::unique_lock lock(mutex_);
  const Region& region = region_of(own.data);
  lock.unlock();
  const uint64_t start = static_cast<const std::byte*>(own.data) - region.own.data();
  const auto bytes_of = [&](size_t chunk) {
    return uint64_t{std::min(kChunkBytes, own.bytes() - chunk * kChunkBytes)};
  };
  const size_t chunks = divide_up(own.bytes(), kChunkBytes);
  std::vector<uint64_t> tickets;
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    for (size_t next = tickets.size(); next < std::min(chunks, chunk + kChunksAhead); ++next) {
      const uint64_t offset = start + next * kChunkBytes;
      const ReadQuestion question{
          .region = region.number, .offset = offset, .bytes = bytes_of(next)};
      tickets.push_back(server_->ask(rank, kRead, net::pack(question)));
    }
    const std::string data = await(rank, tickets[chunk], "a read of its shards");
    if (data.size() != bytes_of(chunk)) {
      comm_.health().raise(Status::kSystem, cat("rank ", rank, " has answered a read wrongly"));
    }
    comm_.device().copy_now(element(into, chunk * kChunkBytes, Dtype::kU8), data.data(),
                            data.size());
  }
}

std::string PeerMemory::await(int peer, uint64_t ticket, const char* what) {
  HealthMonitor& health = comm_.health();
  for (const Deadline deadline(comm_.timeout());;) {
    const std::optional<PeerExit> gone = server_->exit_of(peer);
    if (auto answer = server_->take_answer(ticket, gone ? 0 : timeouts::kMessagePoll)) {
      return std::move(*answer);
    }
    health.check();
    health.raise_if_interrupted([&] { return what; });
    if (gone) health.raise_peer_exit(peer, *gone, what);
    if (deadline.passed()) health.raise_timeout({peer}, what);
  }
}

}  // namespace shardwise::reads
