// Connects each supervisor of a job to every other, passes their statuses on, and notices which of
// them are lost. A supervisor connects to those of lower machines, again and again if need be.
#pragma once

#include <cmath>
#include <condition_variable>
#include <thread>

#include "launch/membership.hpp"

namespace shardwise::launch {

// Makes the supervisor of this process look at its state again.
void wake_supervisor();

class SupervisorLink {
 public:
  // Connects to the other supervisors. Whatever changes `view` then wakes this supervisor.
  SupervisorLink(const SpawnRequest& request, JobMembership& membership);
  // Gives the others a moment to read the last status.
  ~SupervisorLink();

  // Fills in the contacts of this supervisor's status, sends that to the others if it has changed,
  // and returns all machines as they are now.
  View exchange(MachineStatus& own);
  // How long another launcher may be silent before it is lost.
  double silence_limit(const MachineStatus& own) const;
  // Runs `work`, which may fork, while the link's threads hold no lock.
  void while_paused(const std::function<void()>& work);

 private:
  struct Remote {
    void note_unheard(const Member& member) {
      peer = {.member = member, .loss = "is not heard"};
      silence = HUGE_VAL;
    }

    Peer peer;
    // The seconds since its last frame. They are counted in this supervisor's own heartbeats, so
    // that a pause of this machine is no other's silence.
    double silence = 0;
    bool is_connected = false;
  };

  void send_heartbeats();
  void on_frame(int machine, const net::Frame& frame);
  void on_connected(int machine);
  void on_closed(int machine);
  void on_lost(int machine, const std::string& reason);
  void learn(const std::vector<Contact>& contacts);

  const SpawnRequest& request_;
  JobMembership& membership_;
  net::Service& service_;

  // Guards what follows, and the membership's contacts.
  std::mutex mutex_;
  // By machine.
  std::vector<Remote> remotes_;
  // This supervisor's status as it was last sent.
  std::string sent_;
  double silence_limit_;
  bool is_closing_ = false;
  std::condition_variable closing_;
  std::thread heartbeats_;
};

}  // namespace shardwise::launch
