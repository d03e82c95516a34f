// The stream on which a rank's GPU runs its tagged messages, one at a time.
//
// A GPU transport's send waits on the GPU for its receive, and holds up what follows it. So a
// message is launched only when it is matched and both buffers are ready, and all ranks launch in
// one global order, in which the oldest unfinished message can always finish. That order comes from
// reservations: a message is launched while both of its ranks have their lanes reserved for it. The
// lower rank reserves first, so a rank with a reservation only ever waits for a higher one.
#pragma once

#include "comm/messages/request.hpp"
#include "comm/transport.hpp"

namespace shardwise::messages {

class GpuLane {
 public:
  GpuLane(Device& device, Transport& transport)
      : transport_(transport), stream_(device.make_stream()), end_(device.make_event()) {}

  bool try_reserve() { return !std::exchange(is_reserved_, true); }

  // Launches the message that the lane is reserved for, and ends the reservation.
  void launch(Request& request) {
    request.event->hold(stream());
    transport_.run_tagged(request.transfer, stream());
    request.event->record(stream());
    request.is_launched = true;
    is_reserved_ = false;
  }

  // Ends the messages that have been launched, and waits until the GPU has let go of their buffers.
  void abort() {
    transport_.abort();
    end_->record(stream());
    end_->wait(HUGE_VAL);
  }

 private:
  Stream stream() const { return {stream_.get()}; }

  Transport& transport_;
  Owner stream_;
  std::unique_ptr<Event> end_;
  bool is_reserved_ = false;
};

}  // namespace shardwise::messages
