#include "network/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <format>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace moebius {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Null if it cannot be resolved, and then `problem` says why.
Resolved resolve(const Address& address, int flags, std::string& problem) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found)) {
    problem = gai_strerror(status);
  }
  return {found, freeaddrinfo};
}

void set_socket_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof(value));
}

Address address_by(int (*ask)(int, sockaddr*, socklen_t*), int descriptor) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (ask(descriptor, address, &length) != 0 || getnameinfo(address, length, host.data(), host.size(), port.data(),
                                                            port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {"unknown"};  // the connection has been reset already
  }
  return {host.data(), std::stoi(port.data())};
}

// Returns 0, or the error's number.
int await_connection(int descriptor, std::chrono::milliseconds timeout) {
  pollfd watched{.fd = descriptor, .events = POLLOUT};
  int error = ETIMEDOUT;
  socklen_t length = sizeof(error);
  if (poll(&watched, 1, static_cast<int>(timeout.count())) > 0) {
    getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &error, &length);
  }
  return error;
}

std::optional<std::size_t> bytes_moved(ssize_t result) {
  if (result > 0) {
    return result;
  }
  return result < 0 && (errno == EAGAIN || errno == EINTR) ? std::optional<std::size_t>(0) : std::nullopt;
}

// All zeros if it is not in numbers.
in6_addr as_ipv6(const std::string& host) {
  in6_addr address{};
  if (inet_pton(AF_INET6, host.c_str(), &address) != 1) {
    inet_pton(AF_INET6, ("::ffff:" + host).c_str(), &address);
  }
  return address;
}

}  // namespace

std::string Address::text() const {
  return host.find(':') == std::string::npos ? std::format("{}:{}", host, port) : std::format("[{}]:{}", host, port);
}

bool Address::is_loopback() const {
  const in6_addr address = as_ipv6(host);
  return host == "localhost" || IN6_IS_ADDR_LOOPBACK(&address) ||
         (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

bool Address::is_private() const {
  const in6_addr address = as_ipv6(host.substr(0, host.find('%')));  // which an interface's name may follow
  if (!IN6_IS_ADDR_V4MAPPED(&address)) {
    return IN6_IS_ADDR_LOOPBACK(&address) || IN6_IS_ADDR_LINKLOCAL(&address) || (address.s6_addr[0] & 0xFEU) == 0xFCU;
  }
  struct Block {
    int first;
    int lowest_second;
    int highest_second;
  };
  constexpr std::array<Block, 6> kBlocks{
      {{10, 0, 255}, {100, 64, 127}, {127, 0, 255}, {169, 254, 254}, {172, 16, 31}, {192, 168, 168}}};
  const int first = address.s6_addr[12];
  const int second = address.s6_addr[13];
  return std::ranges::any_of(kBlocks, [&](const Block& block) {
    return first == block.first && second >= block.lowest_second && second <= block.highest_second;
  });
}

Address parse_address(std::string_view text) {
  constexpr std::string_view kScheme = "tcp://";
  text.remove_prefix(text.starts_with(kScheme) ? kScheme.size() : 0);
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool in_brackets = host.starts_with('[') && host.ends_with(']');
  host = in_brackets ? host.substr(1, host.size() - 2) : host;
  int port = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), port).ptr;
  if (end != digits.data() + digits.size() || port < 1 || port > 65535 || host.empty() ||
      host.find_first_of(in_brackets ? "[]/ " : "[]/ :") != std::string_view::npos) {
    throw Error("expected a host and a port, such as node-a:20000 or [fd00::1]:20000");
  }
  return {std::string(host), port};
}

Socket::Socket(int descriptor) : descriptor_(descriptor) { set_socket_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1); }

Socket::~Socket() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

Socket Socket::listen(const Address& address) {
  std::string problem;
  Resolved place =
      resolve({address.host == "localhost" ? "127.0.0.1" : address.host, address.port}, AI_NUMERICHOST, problem);
  if (!place) {
    const bool has_ipv6 = Socket(socket(AF_INET6, SOCK_STREAM | kSocketFlags, 0)).descriptor_ >= 0;
    place = resolve({has_ipv6 ? "::" : "0.0.0.0", address.port}, AI_NUMERICHOST, problem);
  }
  Socket listener(socket(place->ai_family, SOCK_STREAM | kSocketFlags, 0));
  set_socket_option(listener.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  set_socket_option(listener.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.descriptor_, place->ai_addr, place->ai_addrlen) != 0 ||
      ::listen(listener.descriptor_, SOMAXCONN) != 0) {
    problem = std::generic_category().message(errno);
    throw Error(std::format("cannot listen on {} ({})", address.text(), problem));
  }
  return listener;
}

Socket Socket::connect(const Address& address, std::chrono::milliseconds timeout) {
  std::string problem;
  const Resolved places = resolve(address, 0, problem);
  for (const addrinfo* place = places.get(); place != nullptr; place = place->ai_next) {
    Socket caller(socket(place->ai_family, SOCK_STREAM | kSocketFlags, 0));
    int error = ::connect(caller.descriptor_, place->ai_addr, place->ai_addrlen) == 0 ? 0 : errno;
    error = error == EINPROGRESS ? await_connection(caller.descriptor_, timeout) : error;
    // A call to a free port of this machine may be given that very port, and reach itself.
    if (error == 0 && caller.own_address() != caller.peer_address()) {
      return caller;
    }
    problem = std::generic_category().message(error == 0 ? ECONNREFUSED : error);
  }
  throw Error(std::format("cannot reach {} ({})", address.text(), problem));
}

std::optional<Socket> Socket::accept() const {
  const int accepted = accept4(descriptor_, nullptr, nullptr, kSocketFlags);
  return accepted < 0 ? std::nullopt : std::optional(Socket(accepted));
}

Address Socket::own_address() const { return address_by(getsockname, descriptor_); }

Address Socket::peer_address() const { return address_by(getpeername, descriptor_); }

std::optional<std::size_t> Socket::read(std::span<std::byte> bytes) const {
  return bytes_moved(recv(descriptor_, bytes.data(), bytes.size(), 0));
}

std::optional<std::size_t> Socket::write(std::span<const std::byte> bytes, bool more) const {
  return bytes_moved(send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL | (more ? MSG_MORE : 0)));
}

void Socket::end_writing() const { shutdown(descriptor_, SHUT_WR); }

}  // namespace moebius
