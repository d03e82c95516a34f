// The calls that a program makes on a communicator between sw_group_start and sw_group_end.
#pragma once

#include <variant>

#include "comm/communicator.hpp"

namespace shardwise {

class CallGroup {
 public:
  using Call = std::variant<Collective, Exchange>;

  explicit CallGroup(Communicator& comm) : comm_(comm) {}

  // Groups may nest. Only the end of the outermost runs the calls.
  void start();
  // Runs the collectives in order, and then all sends and receives as one exchange.
  void end();

  // These check the calls, and then run them, or keep them if a group is open.
  void submit(const Collective& call, Stream stream) {
    if (depth_ == 0) return comm_.run(call, stream);
    submit(std::vector<Call>{call}, stream);
  }
  void submit(std::vector<Call> calls, Stream stream);

 private:
  struct Kept {
    Call call;
    Stream stream;
  };

  void run(const Call& call, Stream stream);

  Communicator& comm_;
  int depth_ = 0;
  std::vector<Kept> kept_;
};

}  // namespace shardwise
