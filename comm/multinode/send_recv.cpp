// Point-to-point messages between any two ranks of a communicator that spans machines.
//
// The sender sends a header with its count and type. The receiver compares that with what it
// expects, and acknowledges it. The data then follows in chunks that fit the message queue, and a
// second acknowledgement ends the transfer, so a send is done only once it has been received.
#include "comm/multinode/send_recv.hpp"

namespace shardwise::multinode {
namespace {

struct SendHeader {
  uint64_t count;
  uint64_t dtype;
};

// The outbox and the inbox each start with the one byte of an acknowledgement. The data follows.
constexpr size_t kDataOffset = 64;

// One exchange. Each step starts a message whose continuation is the next step.
class Transfer {
 public:
  Transfer(ControlPlane& control, const Exchange& exchange, int rank)
      : control_(control),
        queue_(control.queue()),
        exchange_(exchange),
        rank_(rank),
        chunk_(std::min(queue_.box_bytes() - kDataOffset, kMaxMessageBytes)),
        out_(queue_.outbox() + kDataOffset),
        in_(queue_.inbox() + kDataOffset) {}

  void run() {
    *queue_.outbox() = {};
    if (exchange_.to != Exchange::kNobody) {
      new (out_) SendHeader{.count = exchange_.send.count,
                            .dtype = static_cast<uint64_t>(exchange_.send.dtype)};
      queue_.send(exchange_.to, Channel::kSend, out_, sizeof(SendHeader),
                  [this] { await_ack([this] { send_chunk(0); }); });
    }
    if (exchange_.from != Exchange::kNobody) {
      queue_.receive(exchange_.from, Channel::kSend, in_, sizeof(SendHeader),
                     [this] { check_header(); });
    }
    control_.finish([this] { return exchange_.describe(); });
  }

 private:
  void await_ack(MessageQueue::Continuation then) {
    queue_.receive(exchange_.to, Channel::kAck, queue_.inbox(), 1, std::move(then));
  }
  void send_ack(MessageQueue::Continuation then) {
    queue_.send(exchange_.from, Channel::kAck, queue_.outbox(), 1, std::move(then));
  }

  void send_chunk(size_t offset) {
    const size_t bytes = std::min(chunk_, exchange_.send.bytes() - offset);
    if (bytes == 0 || exchange_.is_dry) return await_ack(nullptr);
    std::memcpy(out_, element(exchange_.send.data, offset, Dtype::kU8), bytes);
    queue_.send(exchange_.to, Channel::kSend, out_, bytes,
                [=, this] { send_chunk(offset + bytes); });
  }

  void check_header() {
    const SendHeader header = *reinterpret_cast<const SendHeader*>(in_);
    const auto mismatch =
        exchange_.compare({nullptr, header.count, static_cast<Dtype>(header.dtype)}, rank_);
    if (mismatch) control_.raise(Status::kMismatch, *mismatch);
    send_ack([this] { receive_chunk(0); });
  }

  void receive_chunk(size_t offset) {
    const size_t bytes = std::min(chunk_, exchange_.recv.bytes() - offset);
    if (bytes == 0 || exchange_.is_dry) return send_ack(nullptr);
    queue_.receive(exchange_.from, Channel::kSend, in_, bytes, [=, this] {
      std::memcpy(element(exchange_.recv.data, offset, Dtype::kU8), in_, bytes);
      receive_chunk(offset + bytes);
    });
  }

  ControlPlane& control_;
  MessageQueue& queue_;
  const Exchange& exchange_;
  int rank_;
  size_t chunk_;
  std::byte* out_;
  std::byte* in_;
};

}  // namespace

void send_and_receive(ControlPlane& control, const Exchange& exchange, int rank) {
  control.group().begin(exchange);
  if (exchange.to != rank) return Transfer(control, exchange, rank).run();
  if (exchange.is_dry) return;
  std::copy_n(static_cast<const char*>(exchange.send.data), exchange.send.bytes(),
              static_cast<char*>(exchange.recv.data));
}

}  // namespace shardwise::multinode
