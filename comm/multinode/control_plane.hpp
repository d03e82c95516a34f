// Failure detection for a communicator that spans machines.
//
// Within a machine the shared-memory group knows who is gone, and holds the first failure. Between
// machines the ranks have sockets, whatever carries the data. A rank connects to the peers that it
// exchanges messages with, and a machine's leader, its lowest rank, to the other leaders. There are
// four ways to learn that a wait will not end:
//
// 1. A peer dies, and the kernel closes its sockets. The network thread sees that (`report_loss` in
//    net/service.cpp) and records it here (`on_lost`). At its next poll a wait for the peer
//    (`finish`) reads the record (`exit_of`), and throws. A peer that destroys its communicator
//    sends a goodbye first.
// 2. A rank fails. It sends its error to every other machine, where the rank that receives it
//    fails the whole group in shared memory.
// 3. A rank dies while nobody waits for it directly. A waiting rank asks its peers now and then for
//    the status of their machines, which shows the death (stragglers.cpp).
// 4. The timeout passes. The rank asks every machine how far its ranks have come, and names those
//    that are behind or do not answer (stragglers.cpp).
#pragma once

#include "comm/multinode/message_queue.hpp"
#include "comm/multinode/socket_wire.hpp"
#include "comm/shm/group.hpp"

namespace shardwise::multinode {

class ControlPlane final : public HealthMonitor {
 public:
  // Collective. The sizes are those of the boxes of `queue`, and of `link_queue`.
  ControlPlane(const Membership& membership, size_t box_bytes, size_t link_box_bytes);
  ~ControlPlane();

  const Machines& machines() const { return topology_->machines; }
  shm::Group& group() { return group_; }
  // The collectives' messages, and those of the sends and receives, which other threads drive.
  MessageQueue& queue() { return queue_; }
  MessageQueue& link_queue() { return link_queue_; }
  // Waits for the messages of a channel, or else for all. Throws if a peer is gone, a rank fails,
  // or time runs out.
  void finish(const PeerWatch::Describe& what, std::optional<Channel> channel = std::nullopt);

  void check() const override { group_.check(); }
  Error fail_all(Status status, const std::string& message) override;
  std::optional<PeerExit> exit_of(int rank) override;
  PassLog& passes() override { return group_.passes(); }
  bool has_missed_pass(uint64_t position) override;
  // As exit_of, but a rank that has left counts only once its part of `link_queue` has arrived.
  std::optional<PeerExit> exit_from_link(int rank);

 private:
  struct Peer {
    // Whether a connection with the peer has been begun, and whether one has been made.
    bool is_watched = false;
    bool has_connected = false;
    std::optional<PeerExit> exit;
    // From its goodbye: how many messages with this rank it had finished, in each of the two
    // queues. Some may be on their way.
    uint64_t messages = 0;
    uint64_t link_messages = 0;
    // From its machine's last status: the collectives and passes that it has begun, and its exit.
    std::optional<uint64_t> collectives;
    std::optional<PeerExit> reported_exit;
    PassLog::Copy passes;
    // Whether the peer itself has sent a status, since the search for stragglers began.
    bool has_replied = false;
  };

  // In control_plane.cpp.
  void start_service();
  void connect_to_leaders(const Membership& membership);
  void watch(int rank);
  void on_connected(int rank);
  void on_lost(int rank, const std::string& reason);
  void on_frame(int rank, net::Frame frame);
  void send_failure(int rank, const Error& failure);
  void leave();

  // In stragglers.cpp.
  void send_status(int rank);
  void on_status(int rank, net::Unpacker fields);
  void check_remote_machines(const std::vector<int>& awaited, const PeerWatch::Describe& what);
  void request_status(std::unique_lock<std::mutex>& lock, std::vector<int> ranks);
  void survey_machines(std::unique_lock<std::mutex>& lock);
  Stragglers find_stragglers(const std::vector<int>& suspects) override;

  int rank_;
  std::shared_ptr<Topology> topology_;
  net::Service& service_;
  shm::Group group_;
  std::shared_ptr<SocketWire> sockets_;
  MessageQueue queue_;
  MessageQueue link_queue_;
  // Lets one thread at a time search for stragglers.
  std::mutex search_mutex_;
  // Guards `peers_`.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shardwise::multinode
