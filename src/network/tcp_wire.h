// The wire between nodes that have met without a launcher.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "network/message_socket.h"
#include "network/wire.h"

namespace moebius {

// Two to each peer, so that a pulse never waits behind a tensor. A node has none to itself.
struct PeerConnections {
  std::optional<MessageSocket> messages;
  std::optional<MessageSocket> swaps;
};

std::unique_ptr<Wire> make_tcp_wire(int index, std::vector<PeerConnections> peers);

}  // namespace moebius
