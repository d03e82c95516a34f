// The roster of ranks on several machines. Within a machine it is the shared-memory group. Between
// machines it is sockets, whatever carries the data: they close when a rank dies, they spread the
// first failure, and at a deadline they are asked who is late.
#pragma once

#include "comm/multinode/message_queue.hpp"
#include "comm/multinode/socket_wire.hpp"
#include "comm/shm/group.hpp"

namespace shardwise::multinode {

class Control final : public HealthMonitor {
 public:
  // Collective. No message of the courier is longer than `message_bytes`.
  Control(const Membership& membership, size_t message_bytes);
  ~Control();

  const Machines& machines() const { return topology_->machines; }
  shm::Group& group() { return group_; }
  MessageQueue& queue() { return queue_; }
  // Waits for the courier's messages.
  void finish(const PeerWatch::Describe& what);

  void check() const override { group_.check(); }
  Error fail_all(Status status, const std::string& message) override;
  std::optional<PeerExit> absence(int rank) override;

 private:
  struct Peer {
    bool is_watched = false;
    bool has_answered_the_door = false;
    std::optional<PeerExit> absence;
    // If it left: how many messages it had done with us, some of which may still be on their way.
    uint64_t messages = 0;
    // What its machine said when it was last asked, and whether it said so itself.
    std::optional<uint64_t> collectives;
    std::optional<PeerExit> absence_at_home;
    bool has_spoken = false;
  };

  void start(const Membership& membership, size_t message_bytes);
  void meet_leaders(const Membership& membership);
  void watch(int rank);
  void update(int rank, const std::function<void(Peer&)>& change);
  void receive(int rank, net::Frame frame);
  void answer(int rank);
  void hear_answer(int rank, net::Unpacker fields);
  void look_behind(const std::vector<int>& awaited, const PeerWatch::Describe& what);
  void ask(std::unique_lock<std::mutex>& lock, const std::function<bool(int rank)>& is_asked);
  net::Frame notice_of(const Error& failure) const;
  void leave();
  Stragglers find_stragglers(const std::vector<int>& suspects) override;

  int rank_;
  std::shared_ptr<Topology> topology_;
  net::Network& network_;
  shm::Group group_;
  std::shared_ptr<SocketWire> sockets_;
  MessageQueue queue_;
  std::mutex inquiry_mutex_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shardwise::multinode
