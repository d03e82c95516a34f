// The cards go over sockets to rank 0, at an address that all ranks were told.
#include <mutex>
#include <set>
#include <utility>

#include "bootstrap/rendezvous.hpp"
#include "net/network.hpp"
#include "net/route.hpp"

namespace shardwise::bootstrap {
namespace {

enum FrameType : uint8_t { kCard = 1, kAnswer };

class MasterRendezvous final : public Rendezvous {
 public:
  MasterRendezvous(const Membership& membership, const net::Endpoint& master)
      : Rendezvous(membership, cat("at ", master.describe())), master_(master) {
    if (member.rank != 0) return;
    try {
      start(net::master_address(master), {});
    } catch (const Error& error) {
      fail(error.status(), "rank 0 ", error.what(), ". Give each job its own MASTER_PORT.");
    }
  }

  ~MasterRendezvous() override { network_.reset(); }

 private:
  void start(const std::optional<net::Address>& own, std::vector<net::Address> others) {
    network_ = std::make_unique<net::Network>(own);
    network_->start({member.rank, std::move(others), net::Token::of_job(member.job),
                     sizeof(FailureNote) + kMaxRanks * sizeof(Payload) + 64, member.timeout,
                     [this](int peer, const net::Frame& frame) { receive(peer, frame); },
                     [this](int peer, const std::string& how) { lose(peer, how); },
                     [this](int /*peer*/) {
                       const std::lock_guard lock(mutex_);
                       has_connected_ = true;
                     }});
  }

  void receive(int peer, const net::Frame& frame) {
    const std::lock_guard lock(mutex_);
    require(frame.type == (member.rank == 0 ? kCard : kAnswer), "its type is unknown");
    if (member.rank != 0) return static_cast<void>(answer_ = frame.body);
    require(cards_.size() < kMaxRanks, "there are too many");
    cards_.push_back(net::Unpacker(frame.body).take<Card>());
    guests_.insert(peer);
  }

  void lose(int peer, const std::string& how) {
    const std::lock_guard lock(mutex_);
    if (member.rank == 0 ? guests_.contains(peer) : has_connected_) {
      lost_ = cat("rank ", peer, " ", how, " while the job formed");
    }
    is_asking_ = false;
    last_attempt_ = how;
  }

  std::vector<Card> collect() override {
    const std::lock_guard lock(mutex_);
    if (cards_.empty() && lost_) fail(Status::kPeer, *lost_);
    return std::exchange(cards_, {});
  }

  void announce(Answer& answer) override {
    network_->stop_listening();  // First, or a quick rank's next communicator would find it.
    const std::string_view table(reinterpret_cast<const char*>(answer.table().data()),
                                 answer.table().size());
    std::unique_lock lock(mutex_);
    for (const int guest : guests_)
      network_->send(guest, {kAnswer, net::pack(answer.clip_result, table)});
    lock.unlock();
    network_->flush(member.timeout);
  }

  // Rank 0 may not listen yet, and its name may not even be known yet.
  bool ask(const Card& card, Answer& answer) override {
    if (!network_ || has_failed_to_connect()) {
      const std::optional<net::Address> address = net::reachable_address(master_);
      if (!address) return false;
      if (!network_ || address->describe() != address_.describe()) {
        network_.reset();
        address_ = *address;
        start(std::nullopt, {address_});
      }
    }
    const std::lock_guard lock(mutex_);
    if (!answer_) {
      if (lost_) fail(Status::kPeer, *lost_);
      if (!std::exchange(is_asking_, true)) network_->send(0, {kCard, net::pack(card)});
      return false;
    }
    net::Unpacker fields(*answer_);
    answer.clip_result = fields.take<FailureNote>();
    fields.text().copy(reinterpret_cast<char*>(answer.table().data()), answer.table().size());
    answer_.reset();
    is_asking_ = false;
    return true;
  }

  bool has_failed_to_connect() const {
    const std::lock_guard lock(mutex_);
    return !has_connected_ && !is_asking_;
  }

  std::string trouble() const override {
    if (member.rank == 0) return {};
    if (!network_) return cat("The name ", master_.host, " is not known. ");
    const std::lock_guard lock(mutex_);
    if (last_attempt_.empty() || has_connected_) return {};
    if (last_attempt_ != net::kClosed) return cat("It ", last_attempt_, ". ");
    return "Nothing listens there, or it has another job's name or SHARDWISE_TOKEN. ";
  }

  net::Endpoint master_;
  std::unique_ptr<net::Network> network_;
  mutable std::mutex mutex_;
  std::optional<std::string> lost_;
  // Rank 0's.
  std::vector<Card> cards_;
  std::set<int> guests_;
  // The others'.
  net::Address address_;
  bool is_asking_ = false;
  bool has_connected_ = false;
  std::string last_attempt_;
  std::optional<std::string> answer_;
};

}  // namespace

std::unique_ptr<Rendezvous> meet_at_master(const Membership& membership,
                                           const net::Endpoint& master) {
  return std::make_unique<MasterRendezvous>(membership, master);
}

}  // namespace shardwise::bootstrap
