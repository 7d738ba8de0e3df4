// The other sites whose pages may use the API, and the CORS fields that tell browsers so.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "http/server.h"

namespace moebius {

class AllowedOrigins {
 public:
  // Each is as browsers send it, such as https://app.example.com, or "*" for all. Throws an Error if one is neither.
  explicit AllowedOrigins(std::vector<std::string> origins);

  [[nodiscard]] bool allows_all() const;
  [[nodiscard]] bool allows(std::string_view origin) const { return !entry_for(origin).empty(); }

  // Whether a browser asks, for such a page, if it may send a request. It has no key to show yet.
  [[nodiscard]] bool is_preflight(const HttpHead& head) const;
  // Whole lines for the head of any reply to the request. They have none of the client's text.
  [[nodiscard]] std::string fields_for(const HttpHead& head) const;

 private:
  [[nodiscard]] std::string_view entry_for(std::string_view origin) const;

  std::vector<std::string> origins_;
};

}  // namespace moebius
