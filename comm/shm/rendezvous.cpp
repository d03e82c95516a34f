// Rank 0 listens on a socket named after the job. To each rank that shows the job's key it sends
// the segment; the rank claims its place and says who it is; and when all have, rank 0 tells them
// so.
#include "comm/shm/rendezvous.hpp"

#include <thread>

#include "comm/failure_note.hpp"
#include "comm/join_tracker.hpp"
#include "comm/shm/local_socket.hpp"
#include "core/interruption.hpp"
#include "net/frame.hpp"
#include "net/token.hpp"

namespace shardwise::shm {
namespace {

using net::bytes_of;

std::string socket_name(const Membership& membership) {
  return cat("shardwise/", geteuid(), "/", fingerprint(membership.job));
}

constexpr double kBusySeconds = 0.01;
constexpr size_t kMaxGuests = kMaxLocalRanks + 256;

struct JoinContext : Membership {
  std::vector<int> names;
  // After the names of some of them.
  std::string of_all;
  // It goes only over a local socket, to a process of the same user.
  net::Token key = net::Token::of_job(job);

  [[noreturn]] void fail_absent(std::vector<int> ranks, double seconds) const {
    for (int& absent : ranks) absent = names[absent];
    fail(Status::kTimeout, name_ranks(ranks), of_all, " did not join job \"", job, "\" within ",
         seconds, " s. Check that every rank was started on this machine by the ",
         "same user, or raise ", name_timeout(seconds), ".");
  }

  int wait(const std::vector<int>& sockets, const Deadline& deadline) const {
    int ready = -1;
    const auto any = [&](double seconds) {
      return (ready = wait_for_any(sockets, Deadline(seconds))) >= 0;
    };
    wait_in_slices(deadline, any, patrol);
    return ready;
  }
};

class Host {
 public:
  explicit Host(const JoinContext& membership) : membership_(membership), roll_(membership) {}

  Segment gather(size_t bytes) {
    Descriptor listener = listen_on(socket_name(membership_));
    require(static_cast<bool>(listener), "another process is already rank 0 of job \"",
            membership_.job, "\". Give each job its own MASTER_PORT.");
    const auto answer = [&](FailureNote note) {
      listener = {};  // First, or a quick rank's next communicator would find it.
      for (const Client& guest : guests_) {
        if (guest.has_key) send_message(guest.socket, bytes_of(note));
      }
    };
    try {
      Segment segment = Segment::create();
      segment.commit(0, bytes);
      segment.claim(0);
      while (!roll_.absent().empty()) serve(listener, segment);
      answer({});
      return segment;
    } catch (const Error& error) {
      answer(FailureNote::of(error.status(), error.what()));
      throw;
    }
  }

 private:
  struct Client {
    Descriptor socket;
    bool has_key = false;
    int rank = -1;
  };

  std::vector<int> sockets(const Descriptor& listener, bool with_joined) const {
    std::vector<int> fds;
    fds.reserve(guests_.size() + 1);
    for (const Client& guest : guests_) {
      fds.push_back(with_joined || guest.rank < 0 ? guest.socket.get() : -1);
    }
    fds.push_back(listener.get());
    return fds;
  }

  void serve(const Descriptor& listener, const Segment& segment) {
    // Those who have joined could only die, so while others keep coming they are left out.
    int ready = wait_for_any(sockets(listener, false), Deadline(kBusySeconds));
    if (ready < 0) ready = membership_.wait(sockets(listener, true), roll_.deadline());
    if (ready < 0) membership_.fail_absent(roll_.absent(), roll_.timeout());
    if (ready < std::ssize(guests_)) {
      const auto guest = guests_.begin() + ready;
      return guest->has_key ? hear(guest) : admit(guest, segment);
    }
    const auto stranger = std::ranges::find(guests_, false, &Client::has_key);
    if (guests_.size() >= kMaxGuests && stranger != guests_.end()) guests_.erase(stranger);
    if (Descriptor socket = accept_from(listener)) guests_.push_back({std::move(socket)});
  }

  void admit(std::vector<Client>::iterator guest, const Segment& segment) {
    net::Token key;
    guest->has_key = receive_message(guest->socket, bytes_of(key)) && key == membership_.key;
    if (!guest->has_key) return static_cast<void>(guests_.erase(guest));
    uint64_t version = Hello::kVersion;
    send_message(guest->socket, bytes_of(version), segment.fd());
  }

  void hear(std::vector<Client>::iterator guest) {
    if (guest->rank >= 0) {
      fail(Status::kPeer, "rank ", membership_.names[guest->rank], " died while the job formed");
    }
    Hello hello{};
    if (!receive_message(guest->socket, bytes_of(hello))) {
      guests_.erase(guest);
      return;
    }
    roll_.admit(hello, cat("of job \"", membership_.job, "\""));
    guest->rank = hello.rank;
  }

  const JoinContext& membership_;
  JoinTracker roll_;
  std::vector<Client> guests_;
};

Segment join(const JoinContext& membership) {
  const Deadline deadline(membership.timeout);
  Descriptor socket = connect_to(socket_name(membership));
  for (int pause = 100; !socket; pause = std::min(2 * pause, 20'000)) {
    if (deadline.passed()) membership.fail_absent({0}, membership.timeout);
    membership.patrol();
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    socket = connect_to(socket_name(membership));
  }

  const Deadline patience(deadline.seconds_left() + 1);  // Rank 0 reports at the deadline itself.
  const auto receive = [&](std::span<std::byte> message, Descriptor* file) {
    if (membership.wait({socket.get()}, patience) < 0) {
      membership.fail_absent({0}, membership.timeout);
    }
    if (!receive_message(socket, message, file) || (file != nullptr && !*file)) {
      fail(Status::kPeer, "rank ", membership.names[0], " died or gave up while the job formed",
           file != nullptr ? ", or has another SHARDWISE_TOKEN" : "");
    }
  };
  send_message(socket, std::as_bytes(std::span(membership.key.bytes)));
  uint64_t version = 0;
  Descriptor file;
  receive(bytes_of(version), &file);
  Segment segment(std::move(file));
  const bool claimed = segment.claim(membership.rank);

  Hello hello = Hello::of(membership, deadline);
  send_message(socket, bytes_of(hello));
  FailureNote answer;
  receive(bytes_of(answer), nullptr);
  if (answer.status != Status{}) throw answer.error();
  if (!claimed) fail(Status::kMismatch, "another process is already rank ", membership.rank);
  return segment;
}

}  // namespace

Segment rendezvous(const Membership& membership, const std::vector<int>& names, size_t bytes) {
  require(membership.size <= kMaxLocalRanks, membership.size,
          " ranks on one machine are past the limit of ", kMaxLocalRanks);
  const JoinContext party = names.empty() ? JoinContext{membership, all_ranks(membership.size),
                                                        cat(" of ", membership.size)}
                                          : JoinContext{membership, names, ""};
  return membership.rank == 0 ? Host(party).gather(bytes) : join(party);
}

void check_support() {
  const Segment segment = Segment::create();
  segment.commit(0, 1);
  segment.claim(0);
  listen_on(cat("shardwise/probe/", getpid()));
}

}  // namespace shardwise::shm
