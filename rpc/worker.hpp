// One rank's end of RPC: it calls the others' functions, and serves its own. Any thread may use it.
#pragma once

#include <set>

#include "comm/communicator.hpp"
#include "comm/exit_hook.hpp"
#include "net/service.hpp"
#include "rpc/future.hpp"
#include "rpc/handler_pool.hpp"
#include "rpc/messages.hpp"

namespace shardwise::rpc {

// Serves one call, and returns whether it succeeded. If not, `reply` is the error's message.
using Handler = std::function<bool(int caller, std::string_view data, std::string& reply)>;

struct Settings {
  std::string name = {};
  int threads = 0;
  double timeout = 0;
  std::optional<int> port = {};
  std::map<std::string, Handler, std::less<>> handlers = {};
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

  // In these three, a timeout of 0 stands for that of the settings.
  std::shared_ptr<Future> call(int callee, std::string_view function, std::string_view data,
                               double timeout);
  void barrier(std::string_view name, std::vector<int> members, double timeout);
  void shut_down(double timeout);

 private:
  struct Pending {
    int callee;
    std::shared_ptr<Future> future;
  };
  // The state of the barriers of one set of workers.
  struct BarrierGroup {
    // By worker, the labels of the barriers that it has reached and that have not ended here.
    std::map<int, std::deque<std::string>> labels;
    // This worker's label. A barrier that timed out stays open, and the next call resumes it.
    std::optional<std::string> open;
    // How many members that label has been sent to, in case memory runs out midway.
    size_t sent = 0;
    bool is_awaited = false;
  };

  // In barriers.cpp.
  std::string name_workers(const std::vector<int>& ranks) const;
  bool await(std::unique_lock<std::mutex>& lock, const Deadline& deadline,
             const std::function<bool()>& is_ready);
  std::vector<std::string> exchange_labels(uint64_t key, const std::vector<int>& members,
                                           std::string_view label, const std::string& what,
                                           const Deadline& deadline, double timeout);

  // In worker.cpp.
  std::unique_lock<std::mutex> lock_if_usable();
  double choose_timeout(double given) const;
  void on_connected(int peer);
  void on_frame(int peer, net::Frame frame);
  void on_call(int caller, std::string body);
  void serve(int caller, const CallMessage& call);
  void on_reply(int callee, const ReplyMessage& reply);
  void on_lost(int peer, const std::string& reason);
  void leave();

  Origin origin_;
  int rank_ = 0;
  Settings settings_;
  std::vector<std::string> names_;
  std::optional<net::Service> service_;
  std::optional<HandlerPool> handlers_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t calls_ = 0;
  std::map<uint64_t, Pending> pending_;
  // The workers that are gone, each with a phrase that says how.
  std::map<int, std::string> lost_;
  std::set<int> connected_;
  std::map<uint64_t, BarrierGroup> groups_;
  std::vector<std::string> last_round_;
  bool has_ended_ = false;
  bool has_left_ = false;
  // The memory of the calls to this worker that have not returned.
  std::atomic<size_t> held_bytes_ = 0;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shardwise::rpc
