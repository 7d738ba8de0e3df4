#include "network/message_socket.h"

namespace moebius {

void MessageSocket::send(std::shared_ptr<const Message> message) {
  leaving_.push_back(std::move(message));
  write_some();
}

void MessageSocket::write_some() {
  while (!leaving_.empty()) {
    const Message& message = *leaving_.front();
    const Header header{.bytes = message.size()};
    const std::optional<std::size_t> written =
        written_bytes_ < sizeof(Header)
            ? socket_.write(std::as_bytes(std::span(&header, 1)).subspan(written_bytes_), /*more=*/!message.empty())
            : socket_.write(std::span(message).subspan(written_bytes_ - sizeof(Header)));
    if (written == 0) {
      return;
    }
    // It is for reading to find that the connection has ended, after the peer's last words.
    written_bytes_ = written ? written_bytes_ + *written : sizeof(Header) + message.size();
    if (written_bytes_ == sizeof(Header) + message.size()) {
      leaving_.pop_front();
      written_bytes_ = 0;
    }
  }
}

bool MessageSocket::fill(std::span<std::byte> missing) {
  if (missing.empty()) {
    return true;
  }
  const std::optional<std::size_t> read = socket_.read(missing);
  read_bytes_ += read.value_or(0);
  state_ = read ? state_ : State::kEnded;
  return read == missing.size();
}

std::optional<Message> MessageSocket::poll() {
  write_some();
  if (state_ == State::kOpen && read_bytes_ < sizeof(Header)) {
    const bool is_whole = fill(std::as_writable_bytes(std::span(&header_, 1)).subspan(read_bytes_));
    if (header_.mark != Header().mark || (is_whole && header_.bytes > longest_bytes_)) {
      state_ = State::kForeign;
    } else if (is_whole) {
      arriving_.resize(header_.bytes);
    }
  }
  if (state_ != State::kOpen || read_bytes_ < sizeof(Header) ||
      !fill(std::span(arriving_).subspan(read_bytes_ - sizeof(Header)))) {
    read_bytes_ = state_ == State::kOpen ? read_bytes_ : 0;
    return std::nullopt;
  }
  read_bytes_ = 0;
  return std::exchange(arriving_, {});
}

}  // namespace moebius
