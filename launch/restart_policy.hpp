// Decides what follows an attempt: a restart, the writing of the snapshots, or the end. No I/O is
// done here.
//
// The machines that all hear each other are a *group*, and its lowest machine is the *leader*. When
// all of a group are idle, the leader proposes the next attempt in its status. The others accept it
// by putting it into theirs, and workers start only when every member has.
//
// A cut network leaves several groups, of which only one may train. That is decided by dynamic
// linear voting: a group needs more than half of the members of the last attempt to train, or
// exactly half with the lowest of them. A member that is known to have ended is not counted, and
// the launcher that replaces one has no vote. If it is not known whether an attempt has begun, a
// group needs those votes both of it and of the one before.
#pragma once

#include "launch/attempt.hpp"

namespace shardwise::launch {

// Returns the attempt that this machine is to propose, if it leads an idle group. `waited` is the
// seconds for which no machine has had workers.
std::optional<Attempt> propose_attempt(const SpawnRequest& request, const View& view,
                                       double waited);

// Returns the latest attempt that another machine has proposed and this idle one is to accept.
std::optional<Attempt> offered_attempt(const MachineStatus& own, const View& view);

// Returns why this machine's attempt must end, if something on another machine says so.
std::optional<Ending> ending_elsewhere(const MachineStatus& own, const View& view);

// Returns a machine that waits to be taken into the running attempt, and that all its members hear.
std::optional<int> returned_machine(const MachineStatus& own, const View& view);

}  // namespace shardwise::launch
