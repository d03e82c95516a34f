// The C API of sends, receives, their groups and their requests (shardwise/comm.h).
#include "api/boundary.hpp"
#include "api/handles.hpp"

using namespace shardwise;

struct sw_request {
  std::shared_ptr<messages::Messenger> messenger;
  messages::RequestPtr request;
  Origin origin;
};

namespace {

void submit(std::vector<Transfer> transfers, sw_comm* comm, sw_stream stream) {
  std::vector<CallGroup::Call> calls;
  calls.emplace_back(Exchange{std::move(transfers)});
  deref(comm, "comm").group.submit(std::move(calls), {stream});
}

void post(const Transfer& transfer, int64_t tag, sw_comm* comm, sw_stream stream,
          sw_request*& result) {
  auto handle = std::make_unique<sw_request>();
  handle->request = deref(comm, "comm").post(transfer, tag, {stream});
  handle->messenger = comm->messenger();
  result = handle.release();
}

}  // namespace

sw_status sw_send(const void* send, size_t count, sw_dtype dtype, int to, sw_comm* comm,
                  sw_stream stream) {
  return guarded([&] {
    submit({Transfer::send({send, count, to_comm_dtype(dtype)}, to)}, comm, stream);
  });
}

sw_status sw_recv(void* recv, size_t count, sw_dtype dtype, int from, sw_comm* comm,
                  sw_stream stream) {
  return guarded([&] {
    submit({Transfer::receive({recv, count, to_comm_dtype(dtype)}, from)}, comm, stream);
  });
}

sw_status sw_send_recv(const void* send, size_t send_count, int to, void* recv, size_t recv_count,
                       int from, sw_dtype dtype, sw_comm* comm, sw_stream stream) {
  return guarded([&] {
    const Dtype type = to_comm_dtype(dtype);
    submit({Transfer::send({send, send_count, type}, to),
            Transfer::receive({recv, recv_count, type}, from)},
           comm, stream);
  });
}

sw_status sw_group_start(sw_comm* comm) {
  return guarded([&] { deref(comm, "comm").group.start(); });
}

sw_status sw_group_end(sw_comm* comm) {
  return guarded([&] { deref(comm, "comm").group.end(); });
}

sw_status sw_isend(const void* send, size_t count, sw_dtype dtype, int to, int64_t tag,
                   sw_comm* comm, sw_stream stream, sw_request** request) {
  return guarded([&] {
    sw_request*& result = cleared(request, "request");
    post(Transfer::send({send, count, to_comm_dtype(dtype)}, to), tag, comm, stream, result);
  });
}

sw_status sw_irecv(void* recv, size_t count, sw_dtype dtype, int from, int64_t tag, sw_comm* comm,
                   sw_stream stream, sw_request** request) {
  return guarded([&] {
    sw_request*& result = cleared(request, "request");
    post(Transfer::receive({recv, count, to_comm_dtype(dtype)}, from), tag, comm, stream, result);
  });
}

sw_status sw_request_wait(sw_request* request, double seconds) {
  bool is_done = false;
  const sw_status status = guarded([&] {
    require(seconds >= 0, "seconds must be at least 0, but is ", seconds);
    if (deref(request, "request").origin.is_inherited()) {
      fail(Status::kOrder, "this request belongs to the process that this one was forked from");
    }
    is_done = request->messenger->wait({&request->request, 1}, seconds);
  });
  return status == SW_OK && !is_done ? SW_PENDING : status;
}

void sw_request_destroy(sw_request* request) {
  if (request != nullptr && !request->origin.is_inherited()) delete request;
}
