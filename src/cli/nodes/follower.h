// All that a process other than the first does, whatever the command.
#pragma once

#include "launch/launch.h"
#include "network/network.h"

namespace moebius {

// Obeys the leader's orders until the last. If it `drains`, it passes the signals to stop on to the leader.
void follow_leader(Network& network, LaunchOptions launch, bool drains);

}  // namespace moebius
