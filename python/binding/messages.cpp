// The sends and receives of shardwise.Communicator, and shardwise.Request.
#include <nanobind/stl/pair.h>

#include "python/binding/classes.hpp"

namespace shardwise::python {

// A tagged message, and the array that it uses.
struct Message {
  std::unique_ptr<sw_request, void (*)(sw_request*)> request;
  nb::ndarray<nb::ro> array;
  bool is_done = false;

  sw_status wait(double seconds) {
    const sw_status status = unchecked([&] { return sw_request_wait(request.get(), seconds); });
    is_done |= status != SW_PENDING && status != SW_ERROR_ARGUMENT;
    return status;
  }
};

namespace {

// shardwise.Request. If it is dropped early, the communicator keeps its message.
class MessageRequest {
 public:
  MessageRequest(std::shared_ptr<Message> message, std::weak_ptr<CommHoldings> holdings)
      : message_(std::move(message)), holdings_(std::move(holdings)) {}
  MessageRequest(MessageRequest&&) = default;
  ~MessageRequest() {
    const auto holdings = holdings_.lock();
    if (holdings && !message_->is_done) holdings->dropped.push_back(std::move(message_));
  }

  bool wait(std::optional<double> timeout) {
    require(timeout.value_or(0) >= 0, "timeout must be at least 0");
    return check(message_->wait(timeout.value_or(INFINITY)));
  }

 private:
  std::shared_ptr<Message> message_;
  std::weak_ptr<CommHoldings> holdings_;
};

// Lets go of the dropped messages that have ended. Other threads may drop more meanwhile.
void sweep(CommHoldings& holdings) {
  const std::vector<std::shared_ptr<Message>> dropped = holdings.dropped;
  for (const auto& message : dropped) std::ignore = message->wait(0);
  std::erase_if(holdings.dropped, [](const auto& message) { return message->is_done; });
}

// This does not reserve the handle, since another thread's call may hold it.
template <auto kFunction, Access kAccess>
MessageRequest post(Communicator& comm, const Array& array, int peer, int64_t tag,
                    const AnyStream& stream) {
  sweep(*comm.holdings);
  const StreamUse work(comm.place, stream);
  const Buffer buffer(array, "array", kAccess);
  const auto message = std::make_shared<Message>(
      Message{{nullptr, sw_request_destroy}, buffer.on(comm.place).array});
  MessageRequest request(message,
                         comm.holdings);  // It keeps the array even if a signal handler raises.
  message->is_done = true;
  check(unchecked([&, handle = comm.shared()] {
    sw_request* raw = nullptr;
    const sw_status status = kFunction(buffer.data, buffer.count, buffer.dtype, peer, tag,
                                       handle.get(), work.stream(), &raw);
    message->request.reset(raw);
    message->is_done = status != SW_OK;
    return status;
  }));
  return request;
}

template <auto kFunction, Access kAccess>
void send_or_recv(Communicator& comm, const Array& array, int peer, const AnyStream& stream) {
  const StreamUse work(comm.place, stream);
  const Buffer buffer = work.take(array, "array", kAccess);
  comm.call_on(work, kFunction, buffer.data, buffer.count, buffer.dtype, peer);
}

void send_recv(Communicator& comm, const Array& send, int to, const Array& recv, int from,
               const AnyStream& stream) {
  const StreamUse work(comm.place, stream);
  const Buffer out = work.read(send, "send");
  const Buffer in = work.write(recv, "recv");
  in.of(out.dtype, in.count);
  comm.call_on(work, sw_send_recv, out.data, out.count, to, in.data, in.count, from, in.dtype);
}

using Ends = std::vector<std::pair<Array, int>>;

void exchange(Communicator& comm, const Ends& sends, const Ends& recvs, const AnyStream& stream) {
  const StreamUse work(comm.place, stream);
  std::vector<std::pair<Buffer, int>> all;
  for (const auto& [array, to] : sends) all.emplace_back(work.read(array, "a send"), to);
  for (const auto& [array, from] : recvs) all.emplace_back(work.write(array, "a recv"), from);
  // A group runs even the calls before a refused one, so the peers are checked first.
  for (const auto& [buffer, peer] : all) {
    if (peer >= 0 && peer < comm.size) continue;
    fail(SW_ERROR_ARGUMENT, "peer " + std::to_string(peer) + " is not one of the " +
                                std::to_string(comm.size) + " ranks");
  }
  comm.call([&](sw_comm* raw) {
    sw_status status = sw_group_start(raw);
    if (status != SW_OK) return status;
    for (size_t i = 0; i < all.size() && status == SW_OK; ++i) {
      const auto& [b, peer] = all[i];
      status = i < sends.size() ? sw_send(b.data, b.count, b.dtype, peer, raw, work.stream())
                                : sw_recv(b.data, b.count, b.dtype, peer, raw, work.stream());
    }
    const sw_status at_end = sw_group_end(raw);
    return at_end != SW_OK ? at_end : status;
  });
}

}  // namespace

void bind_messages(nb::module_& module, nb::class_<Communicator>& type) {
  nb::class_<MessageRequest> request(module, "Request", R"(
A message that `Communicator.isend` or `Communicator.irecv` has started.

Dropping it does not cancel the message, whose array stays alive until it is done.)");
  request.def("wait", &MessageRequest::wait, "timeout"_a = nb::none(), R"(
Waits until the message is done, after which its array is free for other uses.

Args:
    timeout: The most seconds to wait. 0 only polls. By default only the communicator's timeout
        limits the wait.

Returns:
    Whether the message is done.)");

  const auto stream = "stream"_a = nb::none();
  const auto tag = "tag"_a = 0;
  type.def("send", send_or_recv<sw_send, Access::kRead>, "array"_a, "to"_a, nb::kw_only(), stream,
           R"(
Sends an array to a rank that calls `recv`.

A send is done only once it has been received, so ranks that send to each other use `send_recv`,
`exchange` or `isend`.

Args:
    array: The values to send.
    to: The rank that receives them.
    stream: The stream that orders the work.)");
  type.def("recv", send_or_recv<sw_recv, Access::kWrite>, "array"_a, "source"_a, nb::kw_only(),
           stream, R"(
Receives an array from a rank that calls `send`.

Args:
    array: The array to fill, of the size and type that are sent.
    source: The rank that sends it.
    stream: The stream that orders the work.)");
  type.def("send_recv", send_recv, "send"_a, "to"_a, "recv"_a, "source"_a, nb::kw_only(), stream,
           R"(
Sends one array and receives another at the same time, as a ring or a swap needs.

Args:
    send: The values to send.
    to: The rank that receives them.
    recv: The array to fill. It has the type of `send`, and does not overlap it.
    source: The rank that sends to this one.
    stream: The stream that orders the work.)");
  type.def("exchange", exchange, "sends"_a, "recvs"_a, nb::kw_only(), stream, R"(
Runs any number of sends and receives at the same time. Only the ranks that they name take part.

The messages between two ranks match in order, and a rank may send to itself.

Args:
    sends: Pairs of an array and the rank to send it to.
    recvs: Pairs of an array to fill and the rank that sends it.
    stream: The stream that orders the work.)");
  type.def("isend", post<sw_isend, Access::kRead>, "array"_a, "to"_a, nb::kw_only(), tag, stream,
           R"(
Starts to send an array to a rank that calls `irecv`, and does not wait.

The message holds up no other work. Any thread may call this, also while another is in a call.

Args:
    array: The values to send, which must not change until the request is done.
    to: The rank that receives them.
    tag: A number that is not negative. The send matches the oldest open `irecv` with that tag.
    stream: The stream after whose work the array is read.

Returns:
    The request to wait for.)");
  type.def("irecv", post<sw_irecv, Access::kWrite>, "array"_a, "source"_a, nb::kw_only(), tag,
           stream, R"(
Starts to receive an array from a rank that calls `isend`, and does not wait.

The message holds up no other work. Any thread may call this, also while another is in a call.

Args:
    array: The array to fill, of the size and type that are sent.
    source: The rank that sends it.
    tag: A number that is not negative. The receive matches the oldest open `isend` with that tag.
    stream: The stream after whose work the array is written.

Returns:
    The request to wait for.)");
}

}  // namespace shardwise::python
