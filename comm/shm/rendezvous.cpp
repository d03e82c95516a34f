// The rendezvous on one machine. Rank 0 listens on a local socket that is named after the job.
//
//   1. A rank connects, and sends the job's key.
//   2. Rank 0 sends it the segment's file descriptor.
//   3. The rank takes its lock on the segment, and sends a Hello.
//   4. When all have, or when that has failed, rank 0 sends each of them the outcome.
#include "comm/shm/rendezvous.hpp"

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

// Bounds the sockets that processes without the key can make rank 0 hold.
constexpr size_t kMaxClients = kMaxLocalRanks + 256;

struct JoinContext : Membership {
  std::vector<int> job_ranks;
  // The text that follows a list of ranks in an error, such as " of 8".
  std::string of_all;
  // The key is sent in the clear, but only over a local socket to a process of the same user.
  net::Token key = net::Token::of_job(job);

  [[noreturn]] void fail_absent(std::vector<int> ranks, double seconds) const {
    for (int& absent : ranks) absent = job_ranks[absent];
    fail(Status::kTimeout, name_ranks(ranks), of_all, " did not join job \"", job, "\" within ",
         seconds, " s. Check that every rank was started on this machine by the ",
         "same user, or raise ", name_timeout(seconds), ".");
  }

  int wait(const std::vector<int>& sockets, const Deadline& deadline) const {
    int ready = -1;
    const auto any = [&](double seconds) {
      ready = wait_for_any(sockets, seconds);
      return ready >= 0;
    };
    wait_in_slices(deadline, any, check_joining);
    return ready;
  }
};

// Rank 0's side of the rendezvous.
class Server {
 public:
  explicit Server(const JoinContext& membership) : membership_(membership), tracker_(membership) {}

  Segment run(size_t bytes) {
    Descriptor listener = listen_on(socket_name(membership_));
    require(static_cast<bool>(listener), "another process is already rank 0 of job \"",
            membership_.job, "\". Give each job its own MASTER_PORT.");
    const auto answer = [&](FailureNote note) {
      listener = {};  // Closed first, or a quick rank's next communicator would connect to it.
      for (const Client& client : clients_) {
        if (client.has_key) send_message(client.socket, bytes_of(note));
      }
    };
    try {
      Segment segment = Segment::create();
      segment.commit(0, bytes);
      segment.lock_rank(0);
      while (!tracker_.absent().empty()) handle_next_event(listener, segment);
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
    fds.reserve(clients_.size() + 1);
    for (const Client& client : clients_) {
      fds.push_back(with_joined || client.rank < 0 ? client.socket.get() : -1);
    }
    fds.push_back(listener.get());
    return fds;
  }

  void handle_next_event(const Descriptor& listener, const Segment& segment) {
    // A rank that has joined can only die, so it is not polled while others keep arriving.
    int ready = wait_for_any(sockets(listener, false), timeouts::kLocalJoinBurst);
    if (ready < 0) ready = membership_.wait(sockets(listener, true), tracker_.deadline());
    if (ready < 0) membership_.fail_absent(tracker_.absent(), tracker_.timeout());
    if (ready < std::ssize(clients_)) {
      const auto client = clients_.begin() + ready;
      if (client->has_key) return receive_hello(client);
      return check_key(client, segment);
    }
    const auto unverified = std::ranges::find(clients_, false, &Client::has_key);
    if (clients_.size() >= kMaxClients && unverified != clients_.end()) clients_.erase(unverified);
    if (Descriptor socket = accept_from(listener)) clients_.push_back({std::move(socket)});
  }

  void check_key(std::vector<Client>::iterator client, const Segment& segment) {
    net::Token key;
    client->has_key = receive_message(client->socket, bytes_of(key)) && key == membership_.key;
    if (!client->has_key) {
      clients_.erase(client);
      return;
    }
    uint64_t version = Hello::kVersion;
    send_message(client->socket, bytes_of(version), segment.fd());
  }

  void receive_hello(std::vector<Client>::iterator client) {
    if (client->rank >= 0) {
      fail(Status::kPeer, "rank ", membership_.job_ranks[client->rank],
           " died while the job formed");
    }
    Hello hello{};
    if (!receive_message(client->socket, bytes_of(hello))) {
      clients_.erase(client);
      return;
    }
    tracker_.admit(hello, cat("of job \"", membership_.job, "\""));
    client->rank = hello.rank;
  }

  const JoinContext& membership_;
  JoinTracker tracker_;
  std::vector<Client> clients_;
};

// The side of every other rank.
Segment join(const JoinContext& membership) {
  const Deadline deadline(membership.timeout);
  Descriptor socket = connect_to(socket_name(membership));
  for (double pause = timeouts::kLocalConnectFirstRetry; !socket; pause *= 2) {
    pause = std::min(pause, timeouts::kLocalConnectLongestRetry);
    if (deadline.passed()) membership.fail_absent({0}, membership.timeout);
    membership.check_joining();
    sleep_seconds(pause);
    socket = connect_to(socket_name(membership));
  }

  const Deadline answer_deadline(deadline.seconds_left() + timeouts::kJoinExtra);
  const auto receive = [&](std::span<std::byte> message, Descriptor* file) {
    if (membership.wait({socket.get()}, answer_deadline) < 0) {
      membership.fail_absent({0}, membership.timeout);
    }
    if (!receive_message(socket, message, file) || (file != nullptr && !*file)) {
      fail(Status::kPeer, "rank ", membership.job_ranks[0], " died or gave up while the job formed",
           file != nullptr ? ", or has another SHARDWISE_TOKEN" : "");
    }
  };
  send_message(socket, std::as_bytes(std::span(membership.key.bytes)));
  uint64_t version = 0;
  Descriptor file;
  receive(bytes_of(version), &file);
  Segment segment(std::move(file));
  const bool is_locked = segment.lock_rank(membership.rank);

  Hello hello = Hello::of(membership, deadline);
  send_message(socket, bytes_of(hello));
  FailureNote answer;
  receive(bytes_of(answer), nullptr);
  if (answer.status != Status{}) throw answer.error();
  if (!is_locked) fail(Status::kMismatch, "another process is already rank ", membership.rank);
  return segment;
}

}  // namespace

Segment rendezvous(const Membership& membership, const std::vector<int>& job_ranks, size_t bytes) {
  require(membership.size <= kMaxLocalRanks, membership.size,
          " ranks on one machine are past the limit of ", kMaxLocalRanks);
  const JoinContext context =
      job_ranks.empty()
          ? JoinContext{membership, all_ranks(membership.size), cat(" of ", membership.size)}
          : JoinContext{membership, job_ranks, ""};
  return membership.rank == 0 ? Server(context).run(bytes) : join(context);
}

void check_support() {
  const Segment segment = Segment::create();
  segment.commit(0, 1);
  segment.lock_rank(0);
  listen_on(cat("shardwise/probe/", getpid()));
}

}  // namespace shardwise::shm
