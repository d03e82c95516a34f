// A client of the TCPStore that torchrun serves on MASTER_PORT. A query is a byte, and then texts
// after their 64-bit lengths.
#include "bootstrap/rendezvous.hpp"
#include "core/host/descriptor.hpp"
#include "core/interruption.hpp"
#include "net/route.hpp"

namespace shardwise::bootstrap {
namespace {

enum Query : uint8_t { kValidate = 0, kSet = 1, kGet = 3, kCheck = 5 };
constexpr uint32_t kMagic = 0x3C85F7CE;

class TorchrunStore final : public Store {
 public:
  TorchrunStore(const net::HostPort& host_port, double timeout)
      : name_(cat("torchrun's store at ", host_port.describe())),
        timeout_(timeout + timeouts::kJoinExtra) {
    const std::optional<net::Address> address = net::reachable_address(host_port);
    if (!address) fail(Status::kUnavailable, "cannot find ", name_, ": the name is not known");
    socket_ = Descriptor(socket(address->family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = 0, .tv_usec = std::lround(1e6 * timeouts::kStoreSocketPoll)};
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      setsockopt(socket_.get(), SOL_SOCKET, option, &limit, sizeof limit);
    }
    while (connect(socket_.get(), address->data(), address->size()) != 0 && errno != EISCONN) {
      const bool is_under_way = errno == EINTR || errno == EINPROGRESS || errno == EALREADY;
      if (!is_under_way) fail_system(cat("connect to ", name_));
      check_wait();
    }
    write(net::pack(kValidate, kMagic));
  }

  void set(const std::string& key, std::span<const std::byte> value) override {
    write(net::pack(kSet, key, net::as_text(value)));
    has(key);  // A set has no reply, and this process may exit right after it.
  }

  bool get(const std::string& key, std::span<std::byte> value) override {
    if (!has(key)) return false;
    write(net::pack(kGet, key));
    expect(read<uint64_t>() == value.size());
    read(value);
    return true;
  }

 private:
  bool has(const std::string& key) {
    write(net::pack(kCheck, uint64_t{1}, key));
    const auto is_absent = read<uint8_t>();
    expect(is_absent <= 1);
    return is_absent == 0;
  }

  void write(std::string_view bytes) {
    since_query_ = {};
    while (!bytes.empty()) {
      bytes.remove_prefix(
          bytes_moved(send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void read(std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      bytes = bytes.subspan(bytes_moved(recv(socket_.get(), bytes.data(), bytes.size(), 0)));
    }
  }

  template <class T>
  T read() {
    T value{};
    read(net::bytes_of(value));
    return value;
  }

  // Takes the result of a send or a receive, and returns how many bytes it has moved.
  size_t bytes_moved(ssize_t bytes) const {
    if (bytes > 0) return bytes;
    const bool is_closed = bytes == 0 || (errno != EINTR && errno != EAGAIN);
    if (is_closed) fail(Status::kPeer, name_, " has closed the connection");
    check_wait();
    return 0;
  }

  // Throws if the program was interrupted, or the query has taken too long.
  void check_wait() const {
    fail_if_interrupted("while the job formed");
    if (since_query_.seconds() > timeout_) fail(Status::kTimeout, name_, " does not answer");
  }

  void expect(bool is_valid) const {
    if (!is_valid) fail(Status::kSystem, name_, " does not answer as that of PyTorch does");
  }

  std::string name_;
  double timeout_;
  Stopwatch since_query_;
  Descriptor socket_;
};

}  // namespace

std::unique_ptr<Store> connect_to_torchrun(const net::HostPort& host_port, double timeout) {
  return std::make_unique<TorchrunStore>(host_port, timeout);
}

}  // namespace shardwise::bootstrap
