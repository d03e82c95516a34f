// Builds the calls of the uneven collectives, and checks what those calls cannot see.
#include "comm/uneven.hpp"

namespace shardwise::uneven {
namespace {

// Adds a transfer with each rank. Each starts at its own, so that the ranks' traffic is spread.
void add_parts(Exchange& exchange, const Parts& parts, bool is_send, int rank) {
  const int size = static_cast<int>(parts.size());
  for (int step = 0; step < size; ++step) {
    const int peer = (rank + step) % size;
    exchange.transfers.push_back({.is_send = is_send, .peer = peer, .buffer = parts[peer]});
  }
}

// Throws unless `own` is this rank's part, or overlaps no part. The parts that are written must not
// overlap each other either.
void check_overlap(const Parts& parts, bool are_sent, ConstBuffer own, int rank, const char* name) {
  Exchange all{.transfers = {Transfer::send(own, rank)}, .label = name};
  all.transfers[0].is_send = !are_sent;
  add_parts(all, parts, are_sent, rank);
  check_no_overlap(all, rank);
}

}  // namespace

Calls all_to_all(const Parts& send, const Parts& recv, int rank) {
  Exchange exchange{.transfers = {}, .label = cat("all_to_all_v(", name_of(send[0].dtype), ")")};
  add_parts(exchange, send, true, rank);
  add_parts(exchange, recv, false, rank);
  return {std::move(exchange)};
}

Calls all_gather(const void* send, const Parts& recv, int rank) {
  check_overlap(recv, false, {send, recv[rank].count, recv[rank].dtype}, rank, "all_gather_v");
  Calls calls;
  for (int root = 0; root < std::ssize(recv); ++root) {
    const Buffer& part = recv[root];
    Collective call = broadcast_in_place(
        part, root,
        cat("all_gather_v(", part.count, " x ", name_of(part.dtype), " from rank ", root, ")"));
    if (root == rank) call.send = send;
    calls.emplace_back(std::move(call));
  }
  return calls;
}

Calls reduce_scatter(const Parts& send, void* recv, const Signature& sum, int rank) {
  check_overlap(send, true, {recv, send[rank].count, sum.dtype}, rank, "reduce_scatter_v");
  Calls calls;
  for (int root = 0; root < std::ssize(send); ++root) {
    Collective call{sum, send[root].data, root == rank ? recv : nullptr};
    call.kind = Kind::kReduce;
    call.root = root;
    call.count = send[root].count;
    call.label = cat("reduce_scatter_v(", call.count, " x ", name_of(call.dtype), " for rank ",
                     root, ", ", call.describe_op(), ")");
    calls.emplace_back(std::move(call));
  }
  return calls;
}

Calls gather(ConstBuffer send, const Parts& recv, int root) {
  Exchange exchange{.transfers = {Transfer::send(send, root)},
                    .label = cat("gather_v(", name_of(send.dtype), ", root ", root, ")")};
  add_parts(exchange, recv, false, root);
  return {std::move(exchange)};
}

Calls scatter(const Parts& send, Buffer recv, int root) {
  Exchange exchange{.transfers = {Transfer::receive(recv, root)},
                    .label = cat("scatter_v(", name_of(recv.dtype), ", root ", root, ")")};
  add_parts(exchange, send, true, root);
  return {std::move(exchange)};
}

}  // namespace shardwise::uneven
