// How much memory and time the clients of an HTTP server may take. docs/deployment.md lists these defaults.
#pragma once

#include <cstddef>

namespace moebius {

struct HttpLimits {
  int connections = 65'536;

  std::size_t head_bytes = std::size_t{64} << 10U;
  std::size_t body_bytes = std::size_t{64} << 20U;
  std::size_t all_requests_bytes = std::size_t{1} << 30U;  // that are arriving, or waiting to be parsed

  // What readers have yet to take.
  std::size_t stream_backlog_bytes = std::size_t{64} << 20U;
  std::size_t all_backlogs_bytes = std::size_t{1} << 30U;

  double handshake_seconds = 10.0;  // of TLS, from when the connection is accepted
  // Longer than a proxy keeps its end open, or the proxy could send a request just as this end closes.
  double idle_seconds = 620.0;
  // A request has this long from its first byte, and more in step with what it has sent.
  double arrival_seconds = 60.0;
  double arrival_bytes_per_second = 64 << 10U;
  // For a reader that takes nothing at all.
  double stall_seconds = 300.0;

  int threads = 0;  // that serve connections; 0 is one for every four cores, and at most four
};

}  // namespace moebius
