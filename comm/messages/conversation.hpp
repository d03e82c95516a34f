// The protocol of the sends and receives between this rank and one peer.
//
//   sender                receiver
//   kOffer     ------->                 The tag, count and type. The receiver keeps the offer until
//                                       it has a receive with that tag.
//              <-------   kAccept       The offer is matched, and the receiver's buffer is ready.
//   kStart     ------->                 So is the sender's. The data follows on its own stream.
//              <-------   kReceipt      All of it has arrived.
//
// Data moves only for a message that both ranks are ready for, so no message holds up another for
// longer than its bytes take. A tiny message travels in its offer, and the receipt is the answer.
//
// On a GPU, kPropose and kConfirm replace the data and the receipt. The lower rank proposes once it
// has reserved its GpuLane, and the higher one confirms once it has too. If the lower rank is the
// sender, its proposal also stands for kStart.
#pragma once

#include <deque>
#include <map>
#include <unordered_set>

#include "comm/messages/gpu_lane.hpp"

namespace shardwise::messages {

class Conversation {
 public:
  // `lane` is null on the host.
  Conversation(int rank, int peer, Link& link, GpuLane* lane)
      : rank_(rank), peer_(peer), link_(link), lane_(lane) {}

  void post(const RequestPtr& request);
  // Does what can be done without waiting, and returns whether there was any.
  bool advance();

  // The requests that are not done.
  const std::unordered_set<RequestPtr>& open() const { return open_; }
  // Whether progress may become possible with no wake-up from the link.
  bool needs_polling() const {
    return !link_.wakes(peer_) || !unready_.empty() || !launched_.empty();
  }
  // Tells the peer of a receive that has waited for long, so that its own error can name it.
  void complain(const RequestPtr& request);
  // Describes a send or a receive that the peer has posted and this rank has not matched, or
  // returns an empty string.
  std::string describe_unmatched() const;
  bool has_unmatched_offer() const { return !offers_.empty(); }
  // Takes notes from now on even if none is sure to come.
  void listen_for_good() { ++answers_due_; }
  // Ends the receives that have no offer yet.
  void cancel_unmatched(const Error& error);

 private:
  struct Outgoing {
    Note note;
    RequestPtr request;
  };

  bool hear_notes();
  void hear(const Note& note);
  void require_of_peer(bool follows_protocol) const;
  void match(const RequestPtr& request, const Note& offer);
  bool find_ready();
  void on_ready(const RequestPtr& request);
  bool move_data();
  bool drive_gpu();
  void say(Note::Kind kind, const RequestPtr& request);
  std::optional<Note::Kind> answer_to(const Note& note, Path path) const;
  bool send_notes();
  void on_sent(const Outgoing& sent);
  bool end_delivered();
  void end(const RequestPtr& request);

  int rank_;
  int peer_;
  Link& link_;
  GpuLane* lane_;
  uint64_t next_id_ = 0;
  std::unordered_set<RequestPtr> open_;
  // The sends, and the matched receives, by whether they are sends and by id.
  std::map<std::pair<bool, uint64_t>, RequestPtr> known_;

  // By tag, oldest first: the receives without an offer, and the offers without a receive.
  std::multimap<int64_t, RequestPtr> unmatched_;
  std::multimap<int64_t, Note> offers_;
  std::optional<Note> complaint_;

  // The notes to send, the one that the link is sending, and how many answers are sure to come.
  std::deque<Outgoing> outgoing_;
  std::optional<Outgoing> being_sent_;
  size_t answers_due_ = 0;

  // The matched requests, by what they wait for: their own stream, the link's stream of data, a
  // reservation of the lane, the GPU, and the link's last acknowledgements.
  std::vector<RequestPtr> unready_;
  std::deque<RequestPtr> sending_;
  std::deque<RequestPtr> receiving_;
  std::deque<RequestPtr> agreed_;
  std::deque<RequestPtr> launched_;
  std::deque<RequestPtr> delivered_;
};

}  // namespace shardwise::messages
