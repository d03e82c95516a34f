// Matches the data frames that arrive with the receives that were started, and acknowledges them.
#include "comm/multinode/socket_wire.hpp"

#include <utility>

namespace shardwise::multinode {

void SocketWire::update(const std::function<void()>& change) {
  {
    const std::lock_guard lock(mutex_);
    change();
    has_changed_ = true;
  }
  changed_.notify_one();
}

void SocketWire::deliver(int peer, net::Frame frame) {
  const int channel = net::Unpacker(frame.body).take<int>();
  require(channel >= 0 && channel < kChannels, "its channel is unknown");
  update([&] {
    Slot& slot = slots_[{peer, channel, frame.type == kAck}];
    require(!slot.arrived, "it came before the receipt of the last");
    if (frame.type == kAck) slot.is_done = true;
    if (frame.type == kData) slot.arrived = std::move(frame.body);
  });
}

void* SocketWire::start(const Message& message) {
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[{message.peer, message.tag, message.is_send}];
  slot.message = message;
  slot.is_done = false;
  lock.unlock();
  const std::string_view data(static_cast<const char*>(message.data), message.bytes);
  if (message.is_send) service_.send(message.peer, net::Frame::of(kData, message.tag, data));
  return &slot;
}

bool SocketWire::test(void* request) {
  Slot& slot = *static_cast<Slot*>(request);
  std::unique_lock lock(mutex_);
  // While the acknowledgement is being sent, `data` is null, and what arrives is the next message.
  if (slot.is_done || !slot.arrived || slot.message.data == nullptr) return slot.is_done;
  const std::string body = *std::exchange(slot.arrived, std::nullopt);
  lock.unlock();

  net::Unpacker fields(body);
  const int channel = fields.take<int>();
  const std::string_view data = fields.text();
  require(data.size() <= slot.message.bytes, "it has ", data.size(), " bytes, not ",
          slot.message.bytes);
  data.copy(static_cast<char*>(std::exchange(slot.message.data, nullptr)), data.size());
  // The receive is done only once the acknowledgement is out, since the process may exit next.
  service_.send(slot.message.peer, net::Frame::of(kAck, channel),
                [this, &slot] { update([&] { slot.is_done = true; }); });
  return false;
}

void SocketWire::pause(double /*idle*/) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, Seconds(timeouts::kMessagePoll), [this] { return has_changed_; });
  has_changed_ = false;
}

}  // namespace shardwise::multinode
