#include "frontend/responses/ids.h"

#include <charconv>
#include <format>
#include <random>

namespace moebius {
namespace {

constexpr std::string_view kResponsePrefix = "resp_";
constexpr std::size_t kResponseDigits = 32;

}  // namespace

std::string fresh_response_id() {
  thread_local std::random_device entropy;
  return std::format("{}{:08x}{:08x}{:08x}{:08x}", kResponsePrefix, entropy(), entropy(), entropy(), entropy());
}

std::string item_id(std::string_view prefix, std::string_view response_id, std::size_t index) {
  return std::format("{}{}{}", prefix, response_id.substr(kResponsePrefix.size()), index);
}

std::optional<ItemPlace> place_of_item(std::string_view id) {
  const std::string_view digits = id.substr(id.find('_') + 1);
  if (digits.size() <= kResponseDigits) {
    return std::nullopt;
  }
  ItemPlace place{.response_id = std::string(kResponsePrefix).append(digits.substr(0, kResponseDigits))};
  const char* const last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data() + kResponseDigits, last, place.index);
  return error == std::errc() && end == last ? std::optional(place) : std::nullopt;
}

}  // namespace moebius
