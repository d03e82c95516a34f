// The C API of the collectives and their operations (shardwise/comm.h).
#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "comm/uneven.hpp"

using namespace shardwise;

namespace {

// The sw_op of the first scaled sum.
constexpr int32_t kFirstScaledSum = 256;

int32_t number_of(const sw_op& op) {
  int32_t number = 0;
  std::memcpy(&number, &op, sizeof number);
  return number;
}

// Returns the part of a signature that says how values are combined.
Signature to_arithmetic(const sw_dtype& dtype, const sw_op& op, const sw_comm& comm) {
  Signature signature{.dtype = to_comm_dtype(dtype)};
  if (const auto scaled = comm.scales.find(number_of(op)); scaled != comm.scales.end()) {
    require(is_float(signature.dtype), "a sum with a scale is not defined for ",
            name_of(signature.dtype));
    signature.scale = scaled->second;
    return signature;
  }
  signature.op = to_enum<Op>(op, SW_OP_XOR, "sw_op");
  // The transports take a bool for a byte, which these two operations keep at 0 or 1.
  if (signature.dtype == Dtype::kBool && signature.op == Op::kSum) signature.op = Op::kMax;
  if (signature.dtype == Dtype::kBool && signature.op == Op::kProd) signature.op = Op::kMin;
  return signature;
}

sw_status run(Kind kind, const void* send, void* recv, size_t count, const sw_dtype& dtype,
              const sw_op& op, int root, sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    Collective call{to_arithmetic(dtype, op, deref(comm, "comm")), send, recv};
    call.kind = kind;
    call.root = root;
    call.count = count;
    comm->group.submit(call, {stream});
  });
}

// Cuts a caller's buffer into its part for each rank. `name` is "send" or "recv".
uneven::Parts to_parts(const void* data, const size_t* counts, const size_t* offsets, Dtype dtype,
                       const sw_comm& comm, const char* name) {
  deref(counts, cat(name, "_counts").c_str());
  aligned(offsets, cat(name, "_offsets").c_str());
  uneven::Parts parts;
  size_t end = 0;
  for (int rank = 0; rank < comm.size(); ++rank) {
    const size_t first = offsets != nullptr ? offsets[rank] : end;
    end = plus(first, counts[rank]);
    require(data != nullptr || counts[rank] == 0, name, " is NULL");
    parts.push_back(
        {counts[rank] > 0 ? element(data, first, dtype) : nullptr, counts[rank], dtype});
    about(cat(name, "'s part for rank ", rank), [&] { comm.device().check(parts.back(), name); });
  }
  return parts;
}

void check_root(int root, const sw_comm& comm) {
  require(root >= 0 && root < comm.size(), "root ", root, " is not one of the ", comm.size(),
          " ranks");
}

}  // namespace

sw_status sw_op_create_scaled_sum(sw_comm* comm, double scale, sw_op* op) {
  return guarded([&] {
    std::map<int32_t, double>& scales = deref(comm, "comm").scales;
    require(std::isfinite(scale), "scale must be finite, but is ", scale);
    const int32_t number = scales.empty() ? kFirstScaledSum : scales.rbegin()->first + 1;
    sw_op& result = deref(op, "op");
    scales[number] = scale;
    result = static_cast<sw_op>(number);
  });
}

sw_status sw_op_destroy(sw_comm* comm, sw_op op) {
  return guarded([&] {
    require(deref(comm, "comm").scales.erase(number_of(op)) == 1, number_of(op),
            " is not from sw_op_create_scaled_sum on this communicator, or was destroyed already");
  });
}

sw_status sw_all_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op,
                        sw_comm* comm, sw_stream stream) {
  return run(Kind::kAllReduce, send, recv, count, dtype, op, 0, comm, stream);
}

sw_status sw_reduce_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype,
                            sw_op op, sw_comm* comm, sw_stream stream) {
  return run(Kind::kReduceScatter, send, recv, recv_count, dtype, op, 0, comm, stream);
}

sw_status sw_all_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype,
                        sw_comm* comm, sw_stream stream) {
  return run(Kind::kAllGather, send, recv, send_count, dtype, SW_OP_SUM, 0, comm, stream);
}

sw_status sw_broadcast(const void* send, void* recv, size_t count, sw_dtype dtype, int root,
                       sw_comm* comm, sw_stream stream) {
  return run(Kind::kBroadcast, send, recv, count, dtype, SW_OP_SUM, root, comm, stream);
}

sw_status sw_reduce(const void* send, void* recv, size_t count, sw_dtype dtype, sw_op op, int root,
                    sw_comm* comm, sw_stream stream) {
  return run(Kind::kReduce, send, recv, count, dtype, op, root, comm, stream);
}

sw_status sw_gather(const void* send, void* recv, size_t send_count, sw_dtype dtype, int root,
                    sw_comm* comm, sw_stream stream) {
  return run(Kind::kGather, send, recv, send_count, dtype, SW_OP_SUM, root, comm, stream);
}

sw_status sw_scatter(const void* send, void* recv, size_t recv_count, sw_dtype dtype, int root,
                     sw_comm* comm, sw_stream stream) {
  return run(Kind::kScatter, send, recv, recv_count, dtype, SW_OP_SUM, root, comm, stream);
}

sw_status sw_all_to_all(const void* send, void* recv, size_t count, sw_dtype dtype, sw_comm* comm,
                        sw_stream stream) {
  return run(Kind::kAllToAll, send, recv, count, dtype, SW_OP_SUM, 0, comm, stream);
}

sw_status sw_all_to_all_v(const void* send, const size_t* send_counts, const size_t* send_offsets,
                          void* recv, const size_t* recv_counts, const size_t* recv_offsets,
                          sw_dtype dtype, sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    const Dtype type = to_comm_dtype(dtype);
    const auto from = to_parts(send, send_counts, send_offsets, type, deref(comm, "comm"), "send");
    const auto to = to_parts(recv, recv_counts, recv_offsets, type, *comm, "recv");
    comm->group.submit(uneven::all_to_all(from, to, comm->rank()), {stream});
  });
}

sw_status sw_all_gather_v(const void* send, void* recv, const size_t* recv_counts,
                          const size_t* recv_offsets, sw_dtype dtype, sw_comm* comm,
                          sw_stream stream) {
  return guarded([&] {
    const auto to = to_parts(recv, recv_counts, recv_offsets, to_comm_dtype(dtype),
                             deref(comm, "comm"), "recv");
    comm->group.submit(uneven::all_gather(send, to, comm->rank()), {stream});
  });
}

sw_status sw_reduce_scatter_v(const void* send, const size_t* send_counts,
                              const size_t* send_offsets, void* recv, sw_dtype dtype, sw_op op,
                              sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    const Signature sum = to_arithmetic(dtype, op, deref(comm, "comm"));
    const auto from = to_parts(send, send_counts, send_offsets, sum.dtype, *comm, "send");
    comm->group.submit(uneven::reduce_scatter(from, recv, sum, comm->rank()), {stream});
  });
}

sw_status sw_gather_v(const void* send, size_t send_count, void* recv, const size_t* recv_counts,
                      const size_t* recv_offsets, sw_dtype dtype, int root, sw_comm* comm,
                      sw_stream stream) {
  return guarded([&] {
    const ConstBuffer own{send, send_count, to_comm_dtype(dtype)};
    check_root(root, deref(comm, "comm"));
    uneven::Parts to;
    if (comm->rank() == root)
      to = to_parts(recv, recv_counts, recv_offsets, own.dtype, *comm, "recv");
    comm->group.submit(uneven::gather(own, to, root), {stream});
  });
}

sw_status sw_scatter_v(const void* send, const size_t* send_counts, const size_t* send_offsets,
                       void* recv, size_t recv_count, sw_dtype dtype, int root, sw_comm* comm,
                       sw_stream stream) {
  return guarded([&] {
    const Buffer own{recv, recv_count, to_comm_dtype(dtype)};
    check_root(root, deref(comm, "comm"));
    uneven::Parts from;
    if (comm->rank() == root)
      from = to_parts(send, send_counts, send_offsets, own.dtype, *comm, "send");
    comm->group.submit(uneven::scatter(from, own, root), {stream});
  });
}

sw_status sw_barrier(sw_comm* comm, sw_stream stream) {
  return guarded([&] { deref(comm, "comm").group.submit(barrier(), {stream}); });
}

sw_status sw_barrier_named(const char* name, sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    deref(comm, "comm")
        .group.submit(barrier(cat("barrier \"", to_name(name, "name"), "\"")), {stream});
  });
}
