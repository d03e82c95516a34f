// How a launcher becomes a member of a job: with all the others at its start, or later, in the
// place of one that was lost.
//
// A new launcher cannot know which it is, so it tries both at the master's address. The rendezvous
// succeeds if all machines are new. On the *rejoin channel*, a running job gives it an invitation.
// Machine 0 listens there, and the others call: a new one to be invited, and a running one, while
// it does not hear machine 0, to invite the launcher that may have replaced that.
#pragma once

#include <mutex>

#include "core/deadline.hpp"
#include "core/host/descriptor.hpp"
#include "launch/attempt.hpp"
#include "net/service.hpp"

namespace shardwise::launch {

class RejoinChannel {
 public:
  explicit RejoinChannel(const SpawnRequest& request) : request_(request) {}

  // On machine 0, begins to listen beside the rendezvous, which must have the port already.
  void listen();
  // Sets what this launcher tells others, now that it is a member.
  void offer(const net::Token& key, std::vector<Contact> contacts);
  // On the other machines, calls the master unless the last call was only just now.
  void call();
  // Returns the invitation that has come since the last time, if any.
  std::optional<Invitation> take();

 private:
  void start(const std::optional<net::Address>& own, std::vector<net::Address> others);
  void on_frame(int machine, const net::Frame& frame);
  net::Frame offered_frame() const;

  const SpawnRequest& request_;
  Deadline next_call_{0};
  std::mutex mutex_;
  net::Address master_;
  std::optional<Invitation> offered_;
  std::optional<Invitation> received_;
  // Last, so that it closes before what its callbacks use is destroyed.
  std::optional<net::Service> service_;
};

// A launcher's place in its job.
struct JobMembership {
  // Joins the job. `check_joining` is called during the wait, and may throw to give up.
  JobMembership(const SpawnRequest& request, const std::function<void()>& check_joining);

  // The token for one of the supervisors' services.
  net::Token token(std::string_view purpose) const;

  net::Token key = net::Token::random();
  // By machine. After the rendezvous all are heard, and after an invitation only this one.
  std::vector<Contact> contacts;
  bool is_founder = true;
  // The address, with no port, at which this launcher listens.
  net::Address host;
  // The link's service, which listens but has not started.
  std::optional<net::Service> service;
  // Its connections carry nothing, and show by their end that a launcher has died. The link's would
  // be reset if they had unread frames, and a firewall can do that too. It is there only if half of
  // the machines may go on.
  std::optional<net::Service> presence;
  // Only for a job that spans machines and may restart.
  std::optional<RejoinChannel> channel;

 private:
  void found(const SpawnRequest& request, const std::function<void()>& check_joining);
  void accept(const SpawnRequest& request, Invitation invitation);
  Contact listen(const SpawnRequest& request, int incarnation);

  // Keeps Contact::port bound, so that no other job is given it.
  Descriptor port_holder_;
};

}  // namespace shardwise::launch
