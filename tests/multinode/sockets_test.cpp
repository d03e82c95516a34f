// Bad bytes on sockets that the tests themselves have the library open.
#include <poll.h>
#include <sys/un.h>

#include <filesystem>
#include <fstream>
#include <future>

#include "core/deadline.hpp"
#include "net/handshake.hpp"
#include "net/service.hpp"
#include "tests/support/ranks.hpp"

namespace shardwise::test {
namespace {

// A socket's address, with room for longer names than net::Address.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t bytes = sizeof storage;

  const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage); }
  socklen_t size() const { return bytes; }
  int family() const { return storage.ss_family; }
  bool is_local() const { return family() == AF_UNIX; }
};

template <class Address>
Descriptor call(const Address& address, const std::string& bytes, int type = SOCK_STREAM) {
  Descriptor socket(::socket(address.family(), type, 0));
  EXPECT_EQ(connect(socket.get(), address.data(), address.size()), 0);
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return socket;
}

// Waits until the other end has closed it, and returns how many bytes came.
size_t drain(const Descriptor& socket) {
  std::array<char, 4096> buffer{};
  size_t total = 0;
  for (ssize_t bytes = 0; (bytes = recv(socket.get(), buffer.data(), buffer.size(), 0)) > 0;)
    total += bytes;
  return total;
}

std::vector<SocketAddress> own_listeners() {
  std::vector<SocketAddress> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (fd <= 2 || getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0)
      continue;
    SocketAddress& address = found.emplace_back();
    getsockname(fd, reinterpret_cast<sockaddr*>(&address.storage), &address.bytes);
  }
  return found;
}

std::string whole(const net::Frame& frame) { return net::header_of(frame) + frame.body; }

// What a listener tells anybody.
constexpr size_t kChallengeBytes = net::kHeaderBytes + sizeof(net::Token);

// Reads the challenge on a new connection, and returns rank 1's answer to it.
std::string answer_on(const Descriptor& socket, const net::Token& token, int callee = 0) {
  std::string bytes(kChallengeBytes, '\0');
  EXPECT_EQ(recv(socket.get(), bytes.data(), bytes.size(), MSG_WAITALL), kChallengeBytes);
  net::Handshake handshake = net::Handshake::of_caller(token, 1, callee);
  return whole(handshake.take({0, bytes.substr(net::kHeaderBytes)}).value());
}

void say(const Descriptor& socket, const std::string& bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// A service of rank 0 that counts its frames and keeps the reasons for its losses.
class Listener {
 public:
  Listener() {
    service_.start(
        {.max_body = 1 << 30,
         .timeout = 100,
         .on_frame = [this](int /*peer*/, const net::Frame& /*frame*/) { ++frames; },
         .on_lost = [this](int /*peer*/,
                           const std::string& how) { losses_.at(lost_++).set_value(how); }});
  }

  Descriptor receive(const std::string& bytes) const { return call(service_.address(), bytes); }
  // The same from a caller that has proved the token. It reads the listener's proof, since closing
  // a socket with unread bytes may discard what was sent.
  Descriptor receive_from_member(const std::string& bytes) const {
    Descriptor socket = receive("");
    say(socket, answer_on(socket, token));
    std::array<char, kChallengeBytes> proof{};
    EXPECT_EQ(recv(socket.get(), proof.data(), proof.size(), MSG_WAITALL), proof.size());
    say(socket, bytes);
    return socket;
  }
  std::string next_loss() { return losses_.at(told_++).get_future().get(); }

  const net::Token token = net::Token::random();
  std::atomic<int> frames = 0;

 private:
  std::array<std::promise<std::string>, 64> losses_;
  size_t lost_ = 0;
  size_t told_ = 0;
  net::Service service_{token, 0, net::resolve({"127.0.0.1", 0})};
};

TEST(Sockets, DropACallerWithoutAFreshProofUnheardAndUnanswered) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    Listener listener;
    const auto is_dropped = [&](const std::function<std::string(const Descriptor&)>& answer) {
      const Descriptor socket = listener.receive("");
      say(socket, answer(socket) + whole({1, "call"}));
      return drain(socket) == 0;
    };
    for (size_t byte = net::kHeaderBytes; byte < net::kHeaderBytes + net::Handshake::kMaxBytes;
         ++byte) {
      EXPECT_TRUE(is_dropped([&](const Descriptor& socket) {
        std::string answer = answer_on(socket, listener.token);
        answer[byte] ^= 1;
        return answer;
      }));
    }
    EXPECT_TRUE(is_dropped([](const Descriptor& s) { return answer_on(s, net::Token::random()); }));
    // A proof that was given to another rank, and one that was recorded on another connection.
    EXPECT_TRUE(is_dropped([&](const Descriptor& s) { return answer_on(s, listener.token, 2); }));
    std::string recorded;
    {
      const Descriptor socket = listener.receive("");
      say(socket, recorded = answer_on(socket, listener.token));
    }
    listener.next_loss();
    EXPECT_TRUE(is_dropped([&](const Descriptor& socket) {
      answer_on(socket, listener.token);
      return recorded;
    }));
    EXPECT_EQ(recorded.find(net::pack(listener.token)), std::string::npos);

    EXPECT_EQ(listener.frames, 0);
    listener.receive_from_member(whole({1, "call"}));
    listener.next_loss();
    EXPECT_EQ(listener.frames, 1);
  });
}

TEST(Handshake, NeedsTheCalleesProofToo) {
  const net::Token token = net::Token::random();
  for (const bool echoes : {false, true}) {
    net::Handshake caller = net::Handshake::of_caller(token, 1, 0);
    net::Handshake callee = net::Handshake::of_callee();
    const net::Frame answer = caller.take(callee.challenge()).value();
    const net::Frame echo{0, answer.body.substr(answer.body.size() - sizeof token)};
    if (echoes) {
      EXPECT_THROW(caller.take(echo), Error);
    } else {
      ASSERT_TRUE(callee.accept(answer, token, 0));
      caller.take(callee.proof());
    }
    EXPECT_EQ(caller.is_done(), !echoes);
  }
}

// The second case of RFC 4231.
TEST(Token, IsAnHmacUnderTheJobsSecret) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    setenv("SHARDWISE_TOKEN", "Jefe", 1);
    const net::Token token = net::Token::of_job("what do ya want for nothing?");
    EXPECT_TRUE(net::pack(token).starts_with("\x5b\xdc\xc1\x46\xbf\x60\x75\x4e"));
  });
}

TEST(Sockets, RefuseOversizedGarbledAndTruncatedFrames) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    Listener listener;
    const std::string oversized = std::string("SWF\1") + net::pack(uint32_t{0xFFFFFFFF});
    for (const auto& [bytes, reason] :
         std::map<std::string, std::string>{{oversized, "past the limit"},
                                            {"GET / HTTP/1.1", "not a frame"},
                                            {whole({0, "again"}), "out of turn"}}) {
      drain(listener.receive_from_member(bytes));
      EXPECT_NE(listener.next_loss().find(reason), std::string::npos) << reason;
    }
    listener.receive_from_member(whole({1, "a whole body"}).substr(0, 12));
    listener.next_loss();
    EXPECT_EQ(listener.frames, 0);
  });
}

TEST(Sockets, TakeNoMemoryForBytesThatAreOnlyPromised) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    Listener listener;
    const size_t before = bytes_in_use(SW_DEVICE_HOST);
    std::vector<Descriptor> callers(20);
    const std::string promise = std::string("SWF\1") + net::pack(uint32_t{1} << 30) + "some";
    for (Descriptor& caller : callers) caller = listener.receive_from_member(promise);
    callers.push_back(listener.receive_from_member(whole({1, {}})));
    while (listener.frames == 0) usleep(1000);
    EXPECT_LT(bytes_in_use(SW_DEVICE_HOST), before + (16 << 20));
  });
}

TEST(Sockets, KeepOnlySoManySilentCallers) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    Listener listener;
    std::vector<Descriptor> silent(300);
    for (Descriptor& caller : silent) caller = listener.receive("");
    listener.receive_from_member("");
    listener.next_loss();
    pollfd first{silent.front().get(), POLLRDHUP, 0};
    EXPECT_EQ(poll(&first, 1, 0), 1);
  });
}

TEST(Sockets, OfAJobOnOneMachineAreLocalAndShrugOffGarbage) {
  run_connected({.machines = {0, 1}}, [](const Rank& rank, sw_comm* comm) {
    const sw::Rpc rpc = sw::make_rpc(comm, {});
    const std::vector<SocketAddress> listeners = own_listeners();
    EXPECT_EQ(listeners.size(), 1) << "the communicator and RPC share one";
    for (const SocketAddress& address : listeners) {
      ASSERT_TRUE(address.is_local());
      EXPECT_LE(drain(call(address, std::string(1 << 20, static_cast<char>(0xFF - rank.rank)))),
                kChallengeBytes);
    }
    sw::check(sw_barrier(comm, nullptr));
    sw::check(sw_rpc_shutdown(rpc.get(), 0));
  });
  run_connected(
      {}, [](const Rank& /*rank*/, sw_comm* /*comm*/) { EXPECT_TRUE(own_listeners().empty()); });
}

// Returns how many threads of this process have `name`.
size_t count_threads(const std::string& name) {
  size_t count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string own;
    std::ifstream(task.path() / "comm") >> own;
    count += own == name ? 1 : 0;
  }
  return count;
}

// A thread that has been joined may stay in /proc for a moment.
bool has_network_threads(size_t count) {
  const Deadline deadline(10);
  while (count_threads("sw-network") != count && !deadline.passed()) usleep(1000);
  return !deadline.passed();
}

TEST(Endpoint, IsOneSocketAndOneThreadForAllCommunicatorsAndRpcWorkers) {
  run_ranks({.machines = {0, 1}}, [](const Rank& rank) {
    std::vector<sw::Comm> comms;
    std::vector<sw::Rpc> workers;
    comms.push_back(rank.connect());
    for (int i = 0; i < 4; ++i) {
      comms.push_back(sw::make<sw::Comm>(sw_comm_split, comms[0].get(), 0, i % 2 * -rank.rank));
      workers.push_back(sw::make_rpc(comms.back().get(), {}));
      sw::check(sw_rpc_barrier(workers.back().get(), nullptr, nullptr, 0, 0));
    }
    EXPECT_EQ(own_listeners().size(), 1);
    EXPECT_TRUE(has_network_threads(1));

    // The endpoint outlives the communicator that opened it, and ends with the last of its users.
    while (!comms.empty()) {
      sw::check(sw_barrier(comms.front().get(), nullptr));
      comms.erase(comms.begin());
    }
    for (const sw::Rpc& worker : workers) sw::check(sw_rpc_shutdown(worker.get(), 0));
    workers.clear();
    EXPECT_TRUE(own_listeners().empty());
    EXPECT_TRUE(has_network_threads(0));
  });
}

TEST(Endpoint, GivesEachServiceOnlyTheCallersThatProveItsToken) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    auto first = std::make_unique<Listener>();
    Listener second;
    ASSERT_EQ(own_listeners().size(), 1);
    second.receive_from_member(whole({1, "call"}));
    second.next_loss();
    EXPECT_EQ(first->frames, 0);
    EXPECT_EQ(second.frames, 1);

    const net::Token closed = first->token;
    first.reset();
    const Descriptor socket = second.receive("");
    say(socket, answer_on(socket, closed) + whole({1, "call"}));
    EXPECT_EQ(drain(socket), 0);
    EXPECT_EQ(second.frames, 1);
  });
}

TEST(Endpoint, IsNotInheritedByAForkedChild) {
  run_ranks({.size = 1}, [](const Rank& /*rank*/) {
    const auto expect_one_frame = [](Listener& listener) {
      listener.receive_from_member(whole({1, "call"}));
      listener.next_loss();
      EXPECT_EQ(listener.frames, 1);
    };
    Listener parents;
    ASSERT_TRUE(has_network_threads(1));
    run_ranks({.size = 2}, [&](const Rank& /*child*/) {
      EXPECT_TRUE(own_listeners().empty());
      Listener own;
      expect_one_frame(own);
    });
    expect_one_frame(parents);
  });
}

TEST(Sockets, OfARendezvousShrugOffGarbageAndAreClosedAfterIt) {
  for (const std::vector<int>& machines : {std::vector<int>{}, {0, 0}}) {
    const auto has_sent = make_visible_to_ranks<std::atomic<bool>>();
    run_ranks({.machines = machines}, [&](const Rank& rank) {
      auto joining = std::async(std::launch::async, [&] {
        while (rank.rank == 1 && !*has_sent) usleep(1000);
        return rank.connect();
      });
      if (rank.rank == 0) {
        while (own_listeners().empty()) usleep(1000);
        const SocketAddress address = own_listeners()[0];
        ASSERT_TRUE(address.is_local() ||
                    net::Address(address.data(), address.size()).is_loopback());
        for (const size_t bytes : {16, 32, 100'000}) {
          drain(call(address, std::string(bytes, 'x'),
                     address.is_local() ? SOCK_SEQPACKET : SOCK_STREAM));
        }
        *has_sent = true;
      }
      const sw::Comm comm = joining.get();
      EXPECT_EQ(sw_barrier(comm.get(), nullptr), SW_OK);
      EXPECT_TRUE(own_listeners().empty());
    });
  }
}

}  // namespace
}  // namespace shardwise::test
