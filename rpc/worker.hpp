// One rank's end of RPC: it calls the others' functions, and serves its own. Any thread may use it.
#pragma once

#include <set>

#include "comm/communicator.hpp"
#include "comm/exit_hook.hpp"
#include "net/network.hpp"
#include "rpc/future.hpp"
#include "rpc/handler_pool.hpp"
#include "rpc/messages.hpp"

namespace shardwise::rpc {

// Returns whether it succeeded. If not, `reply` is its message.
using Handler = std::function<bool(int caller, std::string_view data, std::string& reply)>;

struct Settings {
  std::string name;
  int threads = 0;
  double timeout = 0;
  std::optional<int> port;
  std::map<std::string, Handler, std::less<>> handlers;
};

class Worker {
 public:
  // Collective. If `read` throws on any rank, this throws on all. Handlers run once it returns.
  void open(Communicator& comm, const std::function<Settings()>& read);
  ~Worker();

  bool is_in_handler() const { return handlers_->has_this_thread(); }
  bool is_inherited() const { return origin_.is_inherited(); }
  const std::vector<std::string>& names() const { return names_; }
  int rank_of(std::string_view name) const;

  // A timeout of 0 is that of the settings.
  std::shared_ptr<Future> call(int callee, std::string_view function, std::string_view data,
                               double timeout);
  void barrier(std::string_view name, std::vector<int> members, double timeout);
  void shut_down(double timeout);

 private:
  struct Pending {
    int callee;
    std::shared_ptr<Future> future;
  };
  // The meetings of one set of workers.
  struct Circle {
    // From each worker, for meetings that have not ended here.
    std::map<int, std::deque<std::string>> words;
    // A meeting that timed out stays open, and the next one goes on with it.
    std::optional<std::string> open;
    // How many members that word has been sent to, in case memory runs out midway.
    size_t told = 0;
    bool is_awaited = false;
  };

  std::unique_lock<std::mutex> enter();
  double choose_timeout(double given) const;
  std::string name_workers(const std::vector<int>& ranks) const;
  bool await(std::unique_lock<std::mutex>& lock, const Deadline& deadline,
             const std::function<bool()>& is_ready);
  std::vector<std::string> meet(uint64_t key, const std::vector<int>& members,
                                std::string_view word, const std::string& what,
                                const Deadline& deadline, double timeout);

  void receive(int peer, net::Frame frame);
  void accept(int caller, std::string body);
  void serve(int caller, const CallMessage& call);
  void complete(int callee, const ReplyMessage& reply);
  void lose(int peer, const std::string& how);
  void leave();

  Origin origin_;
  int rank_ = 0;
  Settings settings_;
  std::vector<std::string> names_;
  std::unique_ptr<net::Network> network_;
  std::unique_ptr<HandlerPool> handlers_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t calls_ = 0;
  std::map<uint64_t, Pending> pending_;
  std::map<int, std::string> lost_;
  std::set<int> connected_;
  std::map<uint64_t, Circle> circles_;
  std::vector<std::string> last_wave_;
  bool has_ended_ = false;
  bool has_left_ = false;
  // Of calls to this worker that have not returned.
  std::atomic<size_t> held_bytes_ = 0;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shardwise::rpc
