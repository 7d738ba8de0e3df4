#include "server/origins.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.h"

namespace moebius {
namespace {

constexpr std::string_view kAllOrigins = "*";

// Anything else could never match. Nor may "null" be listed, which any site can give to a frame.
bool is_as_browsers_send(std::string_view origin) {
  const auto is_word = [](std::string_view text, std::string_view marks) {
    return !text.empty() && std::ranges::all_of(text, [marks](unsigned char letter) {
      return std::islower(letter) != 0 || std::isdigit(letter) != 0 ||
             marks.find(static_cast<char>(letter)) != std::string_view::npos;
    });
  };
  const std::size_t mark = origin.find("://");
  const bool has_default_port = (origin.starts_with("http:") && origin.ends_with(":80")) ||
                                (origin.starts_with("https:") && origin.ends_with(":443"));
  return mark != std::string_view::npos && is_word(origin.substr(0, mark), "+-.") &&
         is_word(origin.substr(mark + 3), "-._:[]") && !has_default_port;
}

}  // namespace

AllowedOrigins::AllowedOrigins(std::vector<std::string> origins) : origins_(std::move(origins)) {
  for (const std::string& origin : origins_) {
    if (origin != kAllOrigins && !is_as_browsers_send(origin)) {
      throw Error(
          "--allowed-origins takes * or origins such as https://app.example.com, in lower case and with no path or "
          "default port, not '" +
          origin + "'");
    }
  }
}

bool AllowedOrigins::allows_all() const { return std::ranges::count(origins_, kAllOrigins) > 0; }

bool AllowedOrigins::is_preflight(const HttpHead& head) const {
  return head.method == "OPTIONS" && allows(head.origin);
}

std::string AllowedOrigins::fields_for(const HttpHead& head) const {
  std::string fields = origins_.empty() ? "" : "Vary: Origin\r\n";
  if (!allows(head.origin)) {
    return fields;
  }
  fields.append("Access-Control-Allow-Origin: ").append(entry_for(head.origin)).append("\r\n");
  // The star stands for every field but Authorization. Cookies are never allowed.
  return fields.append(is_preflight(head) ? "Access-Control-Allow-Methods: GET, POST, DELETE\r\n"
                                            "Access-Control-Allow-Headers: Authorization, *\r\n"
                                            "Access-Control-Max-Age: 600\r\n"
                                          : "Access-Control-Expose-Headers: X-Request-Id, Retry-After\r\n");
}

std::string_view AllowedOrigins::entry_for(std::string_view origin) const {
  const auto entry =
      std::ranges::find_if(origins_, [origin](const std::string& one) { return one == origin || one == kAllOrigins; });
  return origin.empty() || entry == origins_.end() ? std::string_view() : *entry;
}

}  // namespace moebius
