// What all services of a process share: the network thread, and the listening socket.
#pragma once

#include <asio/io_context.hpp>
#include <atomic>
#include <condition_variable>
#include <map>
#include <thread>

#include "net/listener.hpp"

namespace shardwise::net {

// A process has one endpoint for as long as it has a service. The thread runs while any service has
// started, and does all the I/O. Other threads either post work to it, or hold a Pause.
class Endpoint {
 public:
  // Stops the network thread between two handlers, so that this thread may use what that one owns.
  // Unlike posting it cannot fail for lack of memory, and it works while there is no thread.
  class Pause {
   public:
    explicit Pause(Endpoint& endpoint);
    ~Pause();

   private:
    Endpoint& endpoint_;
  };

  // Returns the process's endpoint, and makes it if there is none. A forked child starts with none.
  static std::shared_ptr<Endpoint> of_process();

  asio::io_context& io() { return io_; }

  // Adds `client` to the listener at `host`, and returns that. Clients that ask for the same host
  // share a listener. One that asks for a fixed port gets its own, unless `port` is kShared. The
  // caller holds a Pause.
  std::shared_ptr<Listener> listen(const Address& host, Service::Port port,
                                   Listener::Client& client);

  // Count the thread's users: the first starts it, and the last joins it.
  void retain_thread();
  void release_thread();

 private:
  void run();

  asio::io_context io_{1};
  // The shared listeners, by host. There are two if one group is local and another spans machines.
  std::map<std::string, std::weak_ptr<Listener>> listeners_;

  // Held by the network thread while it runs handlers or waits for I/O, and else by a Pause.
  std::mutex io_mutex_;
  std::condition_variable resumed_;
  std::atomic<int> pauses_ = 0;
  bool should_exit_ = false;

  // Guards the thread's start and end.
  std::mutex thread_mutex_;
  int thread_users_ = 0;
  std::thread thread_;
};

}  // namespace shardwise::net
