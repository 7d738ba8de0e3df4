// A client of torch's TCPStore, the table of keys and values at which the members of a trainer's group meet.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "network/socket.h"

namespace moebius {

// Every call throws an Error if the store hangs up or takes longer than the deadline. While one waits it calls `poll`,
// which may throw too. After any of that the connection is of no more use.
class TcpStore {
 public:
  using Poll = std::function<void()>;

  // Tries until the deadline, since a trainer may ask before it listens.
  TcpStore(const Address& address, std::chrono::milliseconds deadline, const Poll& poll);

  // Counts so many members in. The store's owner waits until all of its group are.
  void count_in(int members, const Poll& poll);
  // `key` is as torch's own clients are given it.
  std::optional<std::string> find(std::string_view key, const Poll& poll);

 private:
  void send(std::string_view request, const Poll& poll);
  std::string receive(std::size_t bytes, const Poll& poll);
  // Repeats `move`, which is given how many bytes have moved, until all have.
  void move_all(std::size_t bytes, const std::function<std::optional<std::size_t>(std::size_t)>& move,
                const Poll& poll);

  std::string name_;
  std::chrono::milliseconds deadline_;
  Socket socket_;
};

}  // namespace moebius
