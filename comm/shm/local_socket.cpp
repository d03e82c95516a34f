// Abstract Unix sockets, and the passing of a file descriptor over them.
#include "comm/shm/local_socket.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "core/error.hpp"

namespace shardwise::shm {
namespace {

// Opens a socket, and binds or connects it with `attach`. Returns an empty Descriptor if that fails
// with the errno `expected`, or for a full backlog.
Descriptor open_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t),
                       int expected) {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail_system("open a local socket");
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + length) == 0) {
    return socket;
  }
  if (errno != expected && errno != EAGAIN) fail_system("use a local socket");
  return {};
}

// Keeps a socket only if its peer is of the same user. Abstract sockets have no permissions.
Descriptor if_same_user(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool same = socket &&
                    getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
                    peer.uid == geteuid();
  return same ? std::move(socket) : Descriptor();
}

// A message with room for one file descriptor.
struct SocketMessage {
  SocketMessage(const void* data, size_t bytes) : payload{const_cast<void*>(data), bytes} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor listen_on(const std::string& name) {
  Descriptor socket = open_socket(name, bind, EADDRINUSE);
  if (socket && listen(socket.get(), SOMAXCONN) != 0) fail_system("listen on a local socket");
  return socket;
}

Descriptor connect_to(const std::string& name) {
  return if_same_user(open_socket(name, connect, ECONNREFUSED));
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) fail_system("accept a rank");
  return if_same_user(std::move(socket));
}

void send_message(const Descriptor& socket, std::span<const std::byte> message, int file) {
  SocketMessage raw(message.data(), message.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&raw.header);
  rights->cmsg_len = CMSG_LEN(sizeof file);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  if (file < 0) raw.header.msg_controllen = 0;
  sendmsg(socket.get(), &raw.header, MSG_NOSIGNAL);
}

bool receive_message(const Descriptor& socket, std::span<std::byte> message, Descriptor* file) {
  SocketMessage raw(message.data(), message.size());
  if (file == nullptr) raw.header.msg_controllen = 0;
  const ssize_t bytes = recvmsg(socket.get(), &raw.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  const cmsghdr* rights = bytes > 0 ? CMSG_FIRSTHDR(&raw.header) : nullptr;
  if (file != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    *file = Descriptor(fd);
  }
  return bytes == static_cast<ssize_t>(message.size());
}

int wait_for_any(const std::vector<int>& sockets, double seconds) {
  std::vector<pollfd> watched;
  watched.reserve(sockets.size());
  for (const int socket : sockets) watched.push_back({socket, POLLIN, 0});
  const int milliseconds = static_cast<int>(seconds * 1000) + 1;
  if (poll(watched.data(), watched.size(), milliseconds) < 0 && errno != EINTR) {
    fail_system("wait for the other ranks");
  }
  for (size_t i = 0; i < watched.size(); ++i) {
    if (watched[i].revents != 0) return static_cast<int>(i);
  }
  return -1;
}

}  // namespace shardwise::shm
