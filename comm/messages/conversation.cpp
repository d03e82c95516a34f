// Matches offers with receives, and takes each message through the steps in conversation.hpp.
#include "comm/messages/conversation.hpp"

#include <cstring>

namespace shardwise::messages {
namespace {

using enum Note::Kind;

bool is_ready(const Request& request) { return !request.event || request.event->wait(0); }

// Returns the bytes that a message has yet to move over the link.
std::span<std::byte> rest_of(const Request& request) {
  if (request.path != Path::kHost) return {};
  const Buffer& buffer = request.transfer.buffer;
  return std::span(static_cast<std::byte*>(buffer.data), buffer.bytes())
      .subspan(request.bytes_moved);
}

// Removes and returns the oldest value with a tag, if there is one.
template <class Value>
std::optional<Value> take_oldest(std::multimap<int64_t, Value>& by_tag, int64_t tag) {
  const auto found = by_tag.lower_bound(tag);
  if (found == by_tag.end() || found->first != tag) return std::nullopt;
  return std::move(by_tag.extract(found).mapped());
}

RequestPtr take_front(std::deque<RequestPtr>& queue) {
  RequestPtr front = std::move(queue.front());
  queue.pop_front();
  return front;
}

}  // namespace

Note Note::parse(const std::byte* bytes) {
  const auto is_at_most = [bytes](size_t offset, auto most) {
    return bytes[offset] <= static_cast<std::byte>(most);
  };
  const bool is_valid = is_at_most(offsetof(Note, kind), kWaiting) &&
                        is_at_most(offsetof(Note, is_from_sender), true) &&
                        is_at_most(offsetof(Note, has_data), true) &&
                        is_at_most(offsetof(Note, dtype), kElementTypes.size() - 1);
  if (!is_valid) fail(Status::kSystem, "a rank of another machine has sent a malformed message");
  Note note;
  std::memcpy(&note, bytes, sizeof note);
  return note;
}

void Conversation::post(const RequestPtr& request) {
  open_.insert(request);
  const Buffer& buffer = request->transfer.buffer;
  Note& offer = request->offer;
  offer.tag = request->tag;
  offer.count = buffer.count;
  offer.dtype = buffer.dtype;
  if (!request->transfer.is_send) {
    if (const auto waiting = take_oldest(offers_, request->tag)) return match(request, *waiting);
    unmatched_.emplace(request->tag, request);
    return;
  }
  offer.id = next_id_++;
  const std::span<std::byte> bytes = rest_of(*request);
  offer.has_data =
      request->path != Path::kGpu && bytes.size() <= offer.data.size() && is_ready(*request);
  if (offer.has_data) std::ranges::copy(bytes, offer.data.begin());
  known_[{true, offer.id}] = request;
  say(kOffer, request);
}

bool Conversation::advance() {
  bool any = hear_notes();
  any |= find_ready();
  any |= drive_gpu();
  any |= send_notes();
  any |= move_data();
  any |= end_delivered();
  return any;
}

bool Conversation::hear_notes() {
  bool any = false;
  for (Note note; (answers_due_ > 0 || !unmatched_.empty()) && link_.take_note(peer_, note);) {
    hear(note);
    any = true;
  }
  return any;
}

void Conversation::hear(const Note& note) {
  if (note.kind == kWaiting) {
    complaint_ = note;
    return;
  }
  if (note.kind == kOffer) {
    if (const auto request = take_oldest(unmatched_, note.tag)) return match(*request, note);
    offers_.emplace(note.tag, note);
    return;
  }
  const auto found = known_.find({!note.is_from_sender, note.id});
  require_of_peer(found != known_.end() && found->second->awaited == note.kind);
  const RequestPtr& request = found->second;
  request->awaited.reset();
  --answers_due_;
  if (complaint_ && !note.is_from_sender && complaint_->tag == note.tag) complaint_.reset();
  if (note.kind == kAccept) {
    unready_.push_back(request);
  } else if (note.kind == kReceipt) {
    require_of_peer(request->offer.has_data || rest_of(*request).empty());
    delivered_.push_back(request);
  } else if (note.kind == kConfirm) {
    lane_->launch(*request);
    launched_.push_back(request);
  } else {
    (request->path == Path::kGpu ? agreed_ : receiving_).push_back(request);
  }
}

void Conversation::require_of_peer(bool follows_protocol) const {
  if (follows_protocol) return;
  fail(Status::kSystem, "rank ", peer_, " has broken the protocol of sends and receives");
}

void Conversation::match(const RequestPtr& request, const Note& offer) {
  const Buffer& buffer = request->transfer.buffer;
  if (offer.count != buffer.count || offer.dtype != buffer.dtype) {
    const std::string context =
        request->label.empty() ? Request::describe_tag(offer.tag) : " in " + request->label;
    fail(Status::kMismatch,
         describe_mismatch(peer_, {nullptr, offer.count, offer.dtype}, rank_, buffer, context));
  }
  require_of_peer(!offer.has_data || rest_of(*request).size() <= offer.data.size());
  request->offer = offer;
  known_[{false, offer.id}] = request;
  unready_.push_back(request);
}

bool Conversation::find_ready() {
  const auto proceeds = [this](const RequestPtr& request) {
    if (!is_ready(*request)) return false;
    on_ready(request);
    return true;
  };
  return std::erase_if(unready_, proceeds) > 0;
}

// Takes the next step of a matched message whose buffer on this rank has become ready.
void Conversation::on_ready(const RequestPtr& request) {
  if (request->transfer.is_send) {
    if (request->path == Path::kGpu && rank_ < peer_) return agreed_.push_back(request);
    if (request->path != Path::kGpu) sending_.push_back(request);
    return say(kStart, request);
  }
  if (!request->offer.has_data) return say(kAccept, request);
  const std::span<std::byte> bytes = rest_of(*request);
  std::copy_n(request->offer.data.begin(), bytes.size(), bytes.begin());
  say(kReceipt, request);
}

// Moves one part in each direction. The messages that queue behind it count as making progress.
bool Conversation::move_data() {
  const auto move_front = [](std::deque<RequestPtr>& queue, const auto& move) {
    if (queue.empty()) return false;
    const std::span<std::byte> rest = rest_of(*queue.front());
    const size_t bytes = rest.empty() ? 0 : move(rest);
    if (bytes == 0) return rest.empty();
    queue.front()->bytes_moved += bytes;
    for (const RequestPtr& request : queue) request->waited = 0;
    return true;
  };
  const bool has_put = move_front(sending_, [&](auto rest) { return link_.put_data(peer_, rest); });
  if (has_put && rest_of(*sending_.front()).empty()) sending_.pop_front();
  const bool has_taken =
      move_front(receiving_, [&](auto rest) { return link_.take_data(peer_, rest); });
  if (has_taken && rest_of(*receiving_.front()).empty()) say(kReceipt, take_front(receiving_));
  return has_put || has_taken;
}

bool Conversation::drive_gpu() {
  const bool reserves = !agreed_.empty() && lane_->try_reserve();
  if (reserves) say(rank_ < peer_ ? kPropose : kConfirm, take_front(agreed_));
  const bool has_ended = !launched_.empty() && launched_.front()->event->wait(0);
  if (has_ended) delivered_.push_back(take_front(launched_));
  return reserves || has_ended;
}

void Conversation::say(Note::Kind kind, const RequestPtr& request) {
  Note note = request->offer;
  note.kind = kind;
  note.is_from_sender = request->transfer.is_send;
  outgoing_.push_back({note, request});
  request->awaited = answer_to(note, request->path);
  if (request->awaited) ++answers_due_;
}

// Returns the kind of note with which the peer answers one of this rank's, if it does.
std::optional<Note::Kind> Conversation::answer_to(const Note& note, Path path) const {
  if (note.kind == kOffer) return note.has_data ? kReceipt : kAccept;
  if (note.kind == kAccept) return path == Path::kGpu && peer_ < rank_ ? kPropose : kStart;
  if (note.kind == kStart) return path == Path::kGpu ? kPropose : kReceipt;
  if (note.kind == kPropose) return kConfirm;
  return std::nullopt;
}

bool Conversation::send_notes() {
  for (bool any = false;; any = true) {
    if (being_sent_) {
      if (!link_.is_note_sent(peer_)) return any;
      on_sent(*std::exchange(being_sent_, std::nullopt));
    } else {
      if (outgoing_.empty() || !link_.put_note(peer_, outgoing_.front().note)) return any;
      being_sent_ = std::move(outgoing_.front());
      outgoing_.pop_front();
    }
  }
}

// A receive is done only once its receipt is out, since the process may exit next. A confirmation
// must be out before the launch, which may wait for the peer's.
void Conversation::on_sent(const Outgoing& sent) {
  if (sent.note.kind == kReceipt) end(sent.request);
  if (sent.note.kind != kConfirm) return;
  lane_->launch(*sent.request);
  launched_.push_back(sent.request);
}

// The last open request also waits for the link, which nothing would advance afterwards.
bool Conversation::end_delivered() {
  bool any = false;
  for (; !delivered_.empty() && (open_.size() > 1 || link_.is_idle(peer_)); any = true) {
    end(take_front(delivered_));
  }
  return any;
}

void Conversation::end(const RequestPtr& request) {
  request->is_done = true;
  request->event.reset();
  known_.erase({request->transfer.is_send, request->offer.id});
  open_.erase(request);
}

void Conversation::complain(const RequestPtr& request) {
  const auto [first, last] = unmatched_.equal_range(request->tag);
  if (first != last && first->second == request) say(kWaiting, request);
}

std::string Conversation::describe_unmatched() const {
  if (offers_.empty() && !complaint_) return {};
  const Note& note = complaint_ ? *complaint_ : offers_.begin()->second;
  const Transfer theirs{.is_send = note.is_from_sender, .peer = rank_, .buffer = {}};
  return cat("rank ", peer_, " has posted ", theirs.describe(), Request::describe_tag(note.tag));
}

void Conversation::cancel_unmatched(const Error& error) {
  for (const auto& [tag, request] : std::exchange(unmatched_, {})) {
    request->error = error;
    request->is_done = true;
    request->event.reset();
    open_.erase(request);
  }
}

}  // namespace shardwise::messages
