// The sender says what it has, and waits to be told that the receiver expects just that. After the
// last chunk it waits for a receipt, so a send is done only once it has been received.
#include <cstring>

#include "comm/multinode/collectives.hpp"

namespace shardwise::multinode {
namespace {

struct Offer {
  uint64_t count;
  uint64_t dtype;
};

// Each box starts with the one byte of a receipt, which travels against the data.
constexpr size_t kStart = 64;

class Transfer {
 public:
  Transfer(Control& control, const Exchange& exchange, int rank, size_t round_bytes)
      : control_(control),
        queue_(control.queue()),
        e_(exchange),
        rank_(rank),
        chunk_(round_bytes - kStart),
        out_(queue_.outbox() + kStart),
        in_(queue_.inbox() + kStart) {}

  void run() {
    *queue_.outbox() = {};
    if (e_.to != Exchange::kNobody) {
      new (out_) Offer{e_.send.count, static_cast<uint64_t>(e_.send.dtype)};
      queue_.send(e_.to, Channel::kSend, out_, sizeof(Offer),
                  [this] { await_receipt([this] { put(0); }); });
    }
    if (e_.from != Exchange::kNobody) {
      queue_.receive(e_.from, Channel::kSend, in_, sizeof(Offer), [this] { consider(); });
    }
    control_.finish([this] { return e_.describe(); });
  }

 private:
  void await_receipt(MessageQueue::Then then) {
    queue_.receive(e_.to, Channel::kReceipt, queue_.inbox(), 1, std::move(then));
  }
  void give_receipt(MessageQueue::Then then) {
    queue_.send(e_.from, Channel::kReceipt, queue_.outbox(), 1, std::move(then));
  }

  void put(size_t offset) {
    const size_t bytes = std::min(chunk_, e_.send.bytes() - offset);
    if (bytes == 0 || e_.is_dry) return await_receipt(nullptr);
    std::memcpy(out_, element(e_.send.data, offset, Dtype::kU8), bytes);
    queue_.send(e_.to, Channel::kSend, out_, bytes, [=, this] { put(offset + bytes); });
  }

  void consider() {
    const Offer offer = *reinterpret_cast<const Offer*>(in_);
    const ConstBuffer sent{nullptr, offer.count, static_cast<Dtype>(offer.dtype)};
    if (const auto complaint = e_.compare(sent, rank_))
      control_.raise(Status::kMismatch, *complaint);
    give_receipt([this] { take(0); });
  }

  void take(size_t offset) {
    const size_t bytes = std::min(chunk_, e_.recv.bytes() - offset);
    if (bytes == 0 || e_.is_dry) return give_receipt(nullptr);
    queue_.receive(e_.from, Channel::kSend, in_, bytes, [=, this] {
      std::memcpy(element(e_.recv.data, offset, Dtype::kU8), in_, bytes);
      take(offset + bytes);
    });
  }

  Control& control_;
  MessageQueue& queue_;
  const Exchange& e_;
  int rank_;
  size_t chunk_;
  std::byte* out_;
  std::byte* in_;
};

}  // namespace

void send_and_receive(Control& control, const Exchange& exchange, int rank, size_t round_bytes) {
  control.group().begin(exchange);
  if (exchange.to != rank) return Transfer(control, exchange, rank, round_bytes).run();
  if (exchange.is_dry) return;
  std::copy_n(static_cast<const char*>(exchange.send.data), exchange.send.bytes(),
              static_cast<char*>(exchange.recv.data));
}

}  // namespace shardwise::multinode
