// A blocking HTTP client for a server on this machine: one connection, kept alive.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace moebius {

// Every call throws unless the server answers 200.
class LoopbackClient {
 public:
  explicit LoopbackClient(int port);
  ~LoopbackClient();

  std::string get(std::string_view path);
  // Hands each server-sent event's data to `on_event` as it arrives.
  void post_for_events(std::string_view path, const std::string& json,
                       const std::function<void(std::string_view)>& on_event);

 private:
  class Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace moebius
