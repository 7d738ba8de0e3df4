// What surrounds an HTTP connection: its thread, and what it shares with all the others.
#pragma once

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <optional>
#include <vector>

#include "http/budget.h"
#include "http/registry.h"
#include "http/server.h"

namespace moebius::http_detail {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// Where an awaited operation reports its failure, in place of throwing.
inline auto into(error_code& error) { return asio::redirect_error(asio::use_awaitable, error); }

// What all connections have in common.
struct Commons {
  HttpLimits limits;
  ByteBudget budget{limits.all_requests_bytes};
  std::optional<TlsContext> tls;
  HttpHandlers handlers;
  std::atomic<bool> keep_alive = true;
};

class Connection;

// A thread and what only it touches, so that a connection needs no lock.
struct EventLoop {
  EventLoop(std::size_t max_connections, std::size_t max_backlog_bytes)
      : registry(max_connections, max_backlog_bytes) {}

  Registry<Connection> registry;
  std::vector<char> read_buffer = std::vector<char>(64U << 10U);  // shared, so that an idle connection holds none
  bool stopping = false;
  asio::io_context context;
};

}  // namespace moebius::http_detail
