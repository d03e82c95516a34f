// Checks that all ranks of a communicator that spans machines are in the same collective.
//
// The ranks of each machine compare their calls in shared memory. The M leaders then pass on what
// they know in ceil(log2 M) steps: in the step of distance d, which is 1, 2, 4 and so on, a leader
// sends to the machine d before its own, and receives from the one d after. Each step doubles the
// number of machines that it has heard of. At the end every leader knows the call of machine 0 and
// of the first machine that differs from it, so all report the same mismatch. It is a barrier too.
//
// This costs no round of its own. The inputs of a small call travel in the same messages, which
// makes them an all-gather, and each rank computes its own result. A large call starts the sends of
// its first round between `start` and `finish`, and only its receives wait for the outcome. In a
// call of middling size one more message would still show, so the first step's *encloses* the one
// that the round has for the same rank.
#pragma once

#include "comm/multinode/control_plane.hpp"

namespace shardwise::multinode {

class Agreement {
 public:
  // The most bytes of all ranks' inputs that the messages carry.
  static constexpr size_t kMaxInputBytes = size_t{64} << 10;
  // The room that this class takes at the start of the queue's outbox, and of its inbox.
  static size_t box_bytes(int machines);

  Agreement(ControlPlane& control, int rank);

  // Begins a collective. It waits for the ranks of this machine only. Unless it `may_carry` them,
  // even the inputs of a small call are left to the rounds.
  void start(const Collective& call, bool may_carry);
  // Waits for all ranks, and throws if their calls differ. A second call does nothing.
  void finish();

  bool is_under_way() const { return is_under_way_; }

  // Before `finish`: takes a message along, if one goes to that rank and has room. Returns whether.
  bool enclose(int peer, ConstBuffer message);
  // After `finish`: copies out the message for which `enclose` has returned true on that rank.
  bool take_enclosed(int peer, Buffer message) const;

  // Whether the call that was started is small enough to have its inputs carried.
  bool carries_inputs() const { return carries_inputs_; }
  // After `finish`, the whole `send` buffer of a rank that sends. It is valid until the next call.
  const std::byte* input_of(int rank) const;

 private:
  struct MachineCall {
    int machine = -1;
    shm::CallSignature call = {};
  };
  static constexpr size_t kBeforeLabel = sizeof(MachineCall) - sizeof(shm::Label);
  // What is known of a set of machines: the lowest, and the lowest whose call differs from that.
  struct Summary {
    MachineCall first;
    MachineCall differing;

    bool is_unanimous() const { return differing.machine < 0; }
    void merge(const Summary& other);
    // These write and read its form in a message, which leaves out the unused ends of the labels so
    // that a small call fits in one packet. They return its bytes, at most sizeof(Summary).
    size_t pack(std::byte* message) const;
    size_t unpack(const std::byte* message);
  };
  // The room for one message, which is a Summary and then inputs.
  static constexpr size_t kMessageBytes = round_up(sizeof(Summary), 64) + kMaxInputBytes;

  void lay_out(const Collective& call, bool may_carry);
  void collect_local_inputs(const Collective& call);
  bool has_room_for(size_t bytes) const;
  void start_first_step(ConstBuffer enclosed = {});
  void start_step(int distance, size_t offset, ConstBuffer enclosed = {});
  void take_message(int distance, const std::byte* message);
  int leader_after(int distance) const;

  ControlPlane& control_;
  shm::Group& group_;
  MessageQueue& queue_;
  const Machines& machines_;
  int here_;
  // kMaxInputBytes, or 0 on a wire whose receiver must know the size of a message.
  size_t capacity_;

  bool is_under_way_ = false;
  bool carries_inputs_ = false;
  // Whether the first step may enclose a message, and whether it still waits for that.
  bool encloses_ = false;
  bool is_held_back_ = false;
  const std::byte* enclosed_ = nullptr;
  // The inputs lie in the leader's mailbox, by machine, starting with this one. These are the bytes
  // between those of a machine's ranks, and the offset of each machine's, with the end as the last.
  size_t stride_ = 0;
  std::vector<size_t> starts_;
  Summary summary_;
};

}  // namespace shardwise::multinode
