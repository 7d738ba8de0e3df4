// The ids of responses and of their items. An item's id holds its response's, so the store needs no index of items.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace moebius {

// It cannot be guessed, because on a server without keys it is all that guards a stored response.
std::string fresh_response_id();

// `prefix` is such as "msg_". `index` counts the whole conversation's items, with the output last.
std::string item_id(std::string_view prefix, std::string_view response_id, std::size_t index);

struct ItemPlace {
  std::string response_id;
  std::size_t index = 0;
};

std::optional<ItemPlace> place_of_item(std::string_view id);

}  // namespace moebius
