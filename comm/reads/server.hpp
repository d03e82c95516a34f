// Answers the other ranks' questions on the network thread, whatever this rank is doing: for its
// memory, for the progress of its communicators, and for its GatherMatcher's verdict.
//
// The ranks do not end together: one may export the weights after the others have returned from
// main. So a server outlives its communicator, and keeps its memory and its process until every
// rank has left. The ranks find that out along the matchers' tree: word that a subtree has left
// goes up, and the release comes down. A lost neighbour releases them too, since its shards are
// gone with it.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "comm/health.hpp"
#include "comm/reads/gather_matcher.hpp"
#include "comm/reads/questions.hpp"
#include "core/device.hpp"
#include "core/host/at_exit.hpp"
#include "net/service.hpp"

namespace shardwise::reads {

class Server {
 public:
  // Listens at `host`. Peers that connect before `start` are kept waiting.
  Server(const Membership& membership, const net::Token& token, const net::Address& host,
         std::shared_ptr<Device> device);
  ~Server() { close(); }

  net::Address address() const { return service_.address(); }
  void start(std::vector<net::Address> addresses);
  // Lets the peers read `memory` as the region of that number.
  void add_region(size_t number, SharedMemory memory);

  // The rank whose matcher this one asks: itself, unless it is a leaf of the tree.
  int matcher_rank() const;

  // Any thread may ask, tell and wait.
  // Sends a question, and returns the ticket for its answer.
  uint64_t ask(int peer, FrameType type, std::string_view fields);
  void tell(int peer, net::Frame frame) { service_.send(peer, std::move(frame)); }
  // Returns the answer, if it comes within `seconds`.
  std::optional<std::string> take_answer(uint64_t ticket, double seconds);
  // How a peer that this rank has talked to has gone, if it has.
  std::optional<PeerExit> exit_of(int peer);

  // This rank will ask no more. The server closes once no peer will, if need be in the background.
  static void retire(std::shared_ptr<Server> server);

 private:
  void on_frame(int peer, const net::Frame& frame);
  void on_lost(int peer, const std::string& reason);
  void serve_read(int peer, uint64_t ticket, const ReadQuestion& read);
  void serve_progress(int peer, uint64_t ticket);
  void send(const GatherMatcher::Messages& due);

  std::vector<int> children() const;
  std::vector<int> neighbours() const;
  void leave();
  // These two need the mutex.
  void report_if_subtree_left();
  void release();
  // Waits for the release, or until no question has come for `seconds`. Returns whether it came.
  bool wait_for_release(double seconds);
  void linger_at_exit(int status);
  void close();

  int rank_;
  int size_;
  double timeout_;
  std::shared_ptr<Device> device_;
  net::Service service_;
  // Only the network thread uses it.
  GatherMatcher matcher_;
  std::once_flag closed_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<size_t, SharedMemory> regions_;
  uint64_t tickets_ = 0;
  std::map<uint64_t, std::string> answers_;
  std::map<int, PeerExit> exits_;
  uint64_t questions_served_ = 0;
  bool has_left_ = false;
  // How many of this rank and its children's subtrees have left.
  size_t parts_left_ = 0;
  bool is_released_ = false;

  // A process must leave all its groups before it waits for any.
  AtExit leave_at_exit_{[this](int /*status*/) { leave(); }};
  AtExit linger_at_exit_{[this](int status) { linger_at_exit(status); }, AtExit::Turn::kLast};
};

}  // namespace shardwise::reads
