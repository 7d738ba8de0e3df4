// Whole messages over a socket. It never waits, and never reads past a message's end, so the socket can be put to other
// uses between two.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "network/message.h"
#include "network/socket.h"

namespace moebius {

class MessageSocket {
 public:
  enum class State : std::uint8_t {
    kOpen,
    kEnded,
    kForeign,  // what came was no message, or one beyond the limit
  };

  MessageSocket(Socket socket, std::size_t longest_bytes) : socket_(std::move(socket)), longest_bytes_(longest_bytes) {}

  void send(std::shared_ptr<const Message> message);
  void send(Message message) { send(std::make_shared<const Message>(std::move(message))); }
  // Moves bytes both ways, and returns the next message if all of it has come.
  std::optional<Message> poll();

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool has_messages_under_way() const { return !leaving_.empty() || read_bytes_ > 0; }
  [[nodiscard]] const Socket& socket() const { return socket_; }
  void set_longest(std::size_t bytes) { longest_bytes_ = bytes; }

 private:
  // The mark is a line of text, so that a server of another protocol answers it and does not wait for more.
  struct Header {
    std::array<char, 8> mark{'m', 'o', 'e', 'b', 'i', 'u', 's', '\n'};
    std::uint64_t bytes = 0;
  };

  void write_some();
  // Returns whether they are full.
  bool fill(std::span<std::byte> missing);

  Socket socket_;
  std::size_t longest_bytes_;
  State state_ = State::kOpen;

  std::deque<std::shared_ptr<const Message>> leaving_;
  std::size_t written_bytes_ = 0;  // of the first of those, with its header

  Header header_;
  Message arriving_;
  std::size_t read_bytes_ = 0;  // of those two
};

}  // namespace moebius
