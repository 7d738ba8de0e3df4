// What carries bytes between processes: MPI under a launcher, and TCP without one. No call waits, since the other side
// may be gone.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "network/links.h"
#include "network/message.h"

namespace moebius {

struct Envelope {
  int peer = 0;
  std::shared_ptr<Message> message;  // null in the last from a peer whose connection has ended
};

// One thread at a time may move messages, and another may move swaps meanwhile.
class Wire {
 public:
  virtual ~Wire() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual int index() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // Whether the user has said that each process is a node. If not, their hosts' names tell.
  [[nodiscard]] virtual bool joins_nodes() const = 0;

  virtual void send(Envelope envelope) = 0;
  // Moves messages along, and returns what has arrived: each peer's in the order sent.
  virtual std::vector<Envelope> poll() = 0;
  [[nodiscard]] virtual bool has_messages_under_way() const = 0;

  // Its peers are other processes, and its buffers are in the host's memory.
  virtual void start_swap(const Swap& swap) = 0;
  // Moves it along, and returns whether it is over.
  virtual bool poll_swap() = 0;

  // The peer of a send that will never return. Any thread.
  [[nodiscard]] virtual std::optional<int> peer_of_crashed_send() const { return std::nullopt; }

  // On the thread that made it, with nothing under way. It may wait for the others to call it.
  virtual void close() {}
};

}  // namespace moebius
