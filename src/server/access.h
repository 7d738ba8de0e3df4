// Who may use the server, and who may control it. Where no key is needed, any program may, but no web page other than
// the server's own and those of the allowed origins.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "http/server.h"
#include "server/origins.h"

namespace moebius {

struct AccessOptions {
  std::vector<std::string> api_keys;
  std::optional<std::string> admin_api_key;
  bool allow_unauthenticated_control = false;
  std::vector<std::string> allowed_hosts;    // names that the server goes by, besides localhost and the machine's own
  std::vector<std::string> allowed_origins;  // whose pages are clients, and never more
};

// Whom a route is for.
enum class Audience : std::uint8_t {
  kEveryone,
  kClients,
  kClientsAndTrainers,  // a trainer needs it besides control, so it is open wherever control is
  kControllers,         // it changes the server for everyone
};

// The best key that a request shows.
enum class Credential : std::uint8_t { kNone, kApiKey, kAdminKey };

class AccessPolicy {
 public:
  // `host` is what the server listens on. Throws an Error if no client could send a key, or the options conflict.
  AccessPolicy(AccessOptions options, const std::string& host, bool on_loopback);

  // What is more open than whoever runs the server might think.
  [[nodiscard]] std::vector<std::string> warnings() const;

  [[nodiscard]] const AllowedOrigins& origins() const { return origins_; }

  // Each throws an ApiError, 401 or 403, unless the request may go on.
  [[nodiscard]] Credential admit(const HttpHead& head, Audience audience) const;
  // For a request that was admitted, and whose body turns out to ask for control.
  void require_control(Credential credential) const;
  // The key that a request shows, as a bearer token or in X-Api-Key; of two, the better. It may be empty or wrong.
  [[nodiscard]] std::string_view key_in(const HttpHead& head) const;

 private:
  [[nodiscard]] Credential credential_of(std::string_view given) const;
  void check_origin(const HttpHead& head, Audience audience) const;
  [[nodiscard]] bool is_own_name(const std::string& name) const;
  [[nodiscard]] bool is_allowed(const std::string& name) const;

  std::vector<std::string> keys_;
  std::optional<std::string> admin_key_;
  std::vector<std::string> allowed_names_;
  std::vector<std::string> own_names_;
  AllowedOrigins origins_;
  bool on_loopback_;
  bool control_is_open_;
};

}  // namespace moebius
