// A rendezvous over sockets to rank 0, which listens at an address that all ranks were told.
#include <mutex>
#include <set>

#include "bootstrap/rendezvous.hpp"
#include "net/route.hpp"
#include "net/service.hpp"

namespace shardwise::bootstrap {
namespace {

enum FrameType : uint8_t { kJoinMessage = 1, kJoinReply };

class MasterRendezvous final : public Rendezvous {
 public:
  MasterRendezvous(const Membership& membership, const net::HostPort& master)
      : Rendezvous(membership, cat("at ", master.describe())), master_(master) {
    if (member.rank != 0) return;
    try {
      start(net::master_address(master), {});
    } catch (const Error& error) {
      fail(error.status(), "rank 0 ", error.what(), ". Give each job its own MASTER_PORT.");
    }
  }

 private:
  void start(const std::optional<net::Address>& own, std::vector<net::Address> others) {
    service_.emplace(net::Token::of_job(member.job), member.rank, own);
    service_->start({.addresses = std::move(others),
                     .max_body = sizeof(FailureNote) + kMaxRanks * sizeof(Payload) + 64,
                     .timeout = member.timeout,
                     .on_frame = std::bind_front(&MasterRendezvous::on_frame, this),
                     .on_lost = std::bind_front(&MasterRendezvous::on_lost, this),
                     .on_connected = [this](int /*peer*/) { has_connected_ = true; }});
  }

  void on_frame(int peer, const net::Frame& frame) {
    const std::lock_guard lock(mutex_);
    require(frame.type == (member.rank == 0 ? kJoinMessage : kJoinReply), "its type is unknown");
    if (member.rank != 0) {
      reply_ = frame.body;
      return;
    }
    require(messages_.size() < kMaxRanks, "there are too many");
    messages_.push_back(net::Unpacker(frame.body).take<JoinMessage>());
    joined_.insert(peer);
  }

  // A connection that ends before it has joined is only a failed attempt, which is repeated.
  void on_lost(int peer, const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (member.rank == 0 ? joined_.contains(peer) : has_connected_.load()) {
      loss_ = cat("rank ", peer, " ", reason, " while the job formed");
    }
    has_sent_ = false;
    last_attempt_ = reason;
  }

  std::vector<JoinMessage> poll_messages() override {
    const std::lock_guard lock(mutex_);
    if (messages_.empty() && loss_) fail(Status::kPeer, *loss_);
    return std::exchange(messages_, {});
  }

  void send_reply(JoinReply& reply) override {
    service_->stop_listening();  // First, or a quick rank's next communicator would connect to it.
    const auto frame = net::Frame::of(kJoinReply, reply.failure, net::as_text(reply.table()));
    std::unique_lock lock(mutex_);
    for (const int rank : joined_) service_->send(rank, frame);
    lock.unlock();
    service_->flush(member.timeout);
  }

  // Rank 0 may not listen yet, and its name may not even be known yet, so the name is resolved
  // again for each attempt to connect.
  bool poll_reply(const JoinMessage& message, JoinReply& reply) override {
    if (!has_connected_ && !has_sent_) {
      const std::optional<net::Address> address = net::reachable_address(master_);
      if (!address) return false;
      if (!service_ || address->describe() != address_.describe()) start(std::nullopt, {*address});
      address_ = *address;
    }
    const std::lock_guard lock(mutex_);
    if (!reply_) {
      if (loss_) fail(Status::kPeer, *loss_);
      if (!has_sent_.exchange(true)) service_->send(0, net::Frame::of(kJoinMessage, message));
      return false;
    }
    net::Unpacker fields(*reply_);
    reply.failure = fields.take<FailureNote>();
    fields.text().copy(reinterpret_cast<char*>(reply.table().data()), reply.table().size());
    reply_.reset();
    has_sent_ = false;
    return true;
  }

  std::string explain_silence() const override {
    if (member.rank == 0) return {};
    if (!service_) return cat("The name ", master_.host, " is not known. ");
    const std::lock_guard lock(mutex_);
    if (last_attempt_.empty() || has_connected_) return {};
    if (last_attempt_ != net::kClosed) return cat("It ", last_attempt_, ". ");
    return "Nothing listens there, or it has another job's name or SHARDWISE_TOKEN. ";
  }

  net::HostPort master_;
  mutable std::mutex mutex_;
  // The error for a rank that has joined and then gone.
  std::optional<std::string> loss_;
  // On rank 0: the messages that have not been polled yet, and all who have ever sent one.
  std::vector<JoinMessage> messages_;
  std::set<int> joined_;
  // On the other ranks: the state of the connection to rank 0, and why the last attempt failed.
  net::Address address_;
  std::atomic<bool> has_connected_ = false;
  std::atomic<bool> has_sent_ = false;
  std::string last_attempt_;
  std::optional<std::string> reply_;
  // Last, so that it closes before what its callbacks use is destroyed.
  std::optional<net::Service> service_;
};

}  // namespace

std::unique_ptr<Rendezvous> master_rendezvous(const Membership& member,
                                              const net::HostPort& master) {
  return std::make_unique<MasterRendezvous>(member, master);
}

}  // namespace shardwise::bootstrap
