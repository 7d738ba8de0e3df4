// Messages over MPI, with no call that waits: MPI's own waits spin, and last for ever if the other side is gone.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "network/message.h"
#include "network/mpi_library.h"

namespace moebius {

struct Envelope {
  int peer = 0;
  std::shared_ptr<Message> message;
};

// One thread at a time may call it. There is one in a process's life.
class MpiTransport {
 public:
  // Starts MPI, which waits for all the processes.
  MpiTransport();
  // Ends MPI, which waits for them too. On the thread that started it, and with nothing under way.
  static void close();

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return static_cast<int>(arriving_.size()); }

  void send(Envelope envelope);
  // Moves things along, and returns what has arrived: each peer's messages in the order sent.
  std::vector<Envelope> poll();
  [[nodiscard]] bool has_messages_under_way() const;

 private:
  struct Pending {
    Envelope envelope;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  int index_ = 0;
  std::vector<Pending> leaving_;
  std::vector<std::deque<Pending>> arriving_;  // [peer]
};

}  // namespace moebius
