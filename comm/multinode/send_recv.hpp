// Sends and receives in a communicator that spans machines.
#pragma once

#include "comm/multinode/control_plane.hpp"

namespace shardwise::multinode {

// Runs an exchange. Its send and its receive make progress apart from each other.
void send_and_receive(ControlPlane& control, const Exchange& exchange, int rank);

}  // namespace shardwise::multinode
