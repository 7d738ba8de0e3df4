// TCP sockets, on which only connecting waits.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace moebius {

struct Address {
  std::string host;  // a name, or an address in IPv4 or IPv6
  int port = 0;

  [[nodiscard]] std::string text() const;
  // Whether the host is in numbers, and in a range that the internet does not route.
  [[nodiscard]] bool is_private() const;
  // Whether only this machine can reach a listener on it.
  [[nodiscard]] bool is_loopback() const;
  bool operator==(const Address&) const = default;
};

// From HOST:PORT or [IPV6]:PORT, either of which may follow tcp://. Throws an Error if it is neither.
Address parse_address(std::string_view text);

class Socket {
 public:
  // These two throw an Error with the system's reason. Only a host in numbers, or localhost, confines a listener to
  // that address: a name may not resolve yet, or may stand for a proxy. Port 0 is any free one.
  static Socket listen(const Address& address);
  static Socket connect(const Address& address, std::chrono::milliseconds timeout);

  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  [[nodiscard]] std::optional<Socket> accept() const;

  [[nodiscard]] Address own_address() const;
  [[nodiscard]] Address peer_address() const;

  // Both return how many bytes have moved, which may be 0, or nothing once the connection has ended. The bytes must not
  // be empty. With `more`, what is written may wait to share a packet with the next.
  [[nodiscard]] std::optional<std::size_t> read(std::span<std::byte> bytes) const;
  [[nodiscard]] std::optional<std::size_t> write(std::span<const std::byte> bytes, bool more = false) const;
  void end_writing() const;

 private:
  explicit Socket(int descriptor);

  int descriptor_;
};

}  // namespace moebius
