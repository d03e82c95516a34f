// Sends and receives over shared memory. The sender fills its two outboxes in turn, and the
// receiver empties them, so the two copies of a message overlap. A send ends only when all of it
// has been received. A rank therefore has at most one send under way, and one pair of outboxes
// serves all its peers.
#include "comm/shm/collectives.hpp"

namespace shardwise::shm {
namespace {

class Transfer {
 public:
  Transfer(Group& group, const Exchange& exchange)
      : group_(group),
        exchange_(exchange),
        chunks_to_put_(chunks(exchange.send, exchange.to)),
        chunks_to_take_(chunks(exchange.recv, exchange.from)) {}

  void run() {
    const Group::Condition progress{
        .ready = [this] { return can_put() || can_take() || is_done(); },
        .missing =
            [this](int peer) {
              return (peer == exchange_.to && !can_put() && !is_sent()) ||
                     (peer == exchange_.from && !can_take() && taken_ < chunks_to_take_);
            },
        .describe = [this] { return describe(); }};
    while (!is_done()) {
      group_.await(progress);
      if (can_put()) put();
      if (can_take()) take();
    }
  }

 private:
  // Returns a message's number of chunks. An empty one has one, so that it is matched like any
  // other.
  size_t chunks(ConstBuffer buffer, int peer) const {
    if (peer == Exchange::kNobody) return 0;
    return exchange_.is_dry ? 1 : std::max<size_t>(1, divide_up(buffer.bytes(), kOutboxBytes));
  }

  template <class Void>
  BasicBuffer<Void> chunk_of(BasicBuffer<Void> buffer, size_t chunk) const {
    if (exchange_.is_dry) return {};
    const size_t each = kOutboxBytes / size_of(buffer.dtype);
    return buffer.slice(chunk * each, std::min(each, buffer.count - chunk * each));
  }

  Outbox& outbox(int rank, size_t chunk) const { return group_.slot(rank).outboxes[chunk % 2]; }
  bool is_free(size_t chunk) const {
    return Group::observe(outbox(group_.rank(), chunk).receiver) == 0;
  }
  bool can_put() const { return put_ < chunks_to_put_ && is_free(put_); }
  bool can_take() const {
    return taken_ < chunks_to_take_ &&
           Group::observe(outbox(exchange_.from, taken_).receiver) == group_.rank() + 1U;
  }
  bool is_sent() const { return put_ == chunks_to_put_ && is_free(0) && is_free(1); }
  bool is_done() const { return taken_ == chunks_to_take_ && is_sent(); }

  void put() {
    Outbox& box = outbox(group_.rank(), put_);
    const ConstBuffer chunk = chunk_of(exchange_.send, put_++);
    box.dtype = exchange_.send.dtype;
    box.count = exchange_.send.count;
    host::copy(box.data.data(), chunk.data, chunk.bytes(), host::Output::kToCache);
    group_.signal(box.receiver, exchange_.to + 1);
  }

  void take() {
    Outbox& box = outbox(exchange_.from, taken_);
    const Buffer& recv = exchange_.recv;
    if (const auto mismatch = exchange_.compare({nullptr, box.count, box.dtype}, group_.rank())) {
      group_.raise(Status::kMismatch, *mismatch);
    }
    const Buffer chunk = chunk_of(recv, taken_++);
    host::copy(chunk.data, box.data.data(), chunk.bytes(), host::output_for(recv.bytes()));
    group_.signal(box.receiver, 0);
  }

  std::string describe() const {
    Exchange rest = exchange_;
    if (is_sent()) rest.to = Exchange::kNobody;
    if (taken_ == chunks_to_take_) rest.from = Exchange::kNobody;
    return rest.describe();
  }

  Group& group_;
  const Exchange& exchange_;
  size_t chunks_to_put_;
  size_t chunks_to_take_;
  size_t put_ = 0;
  size_t taken_ = 0;
};

}  // namespace

void send_and_receive(Group& group, const Exchange& exchange) {
  group.begin(exchange);
  Transfer(group, exchange).run();
}

}  // namespace shardwise::shm
