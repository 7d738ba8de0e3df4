// Answers the requests about a stored response, at /v1/responses/{id} and under it.
#pragma once

#include <string>
#include <string_view>

#include "frontend/responses/store.h"

namespace moebius {

// All throw an ApiError that says what is wrong. `key` is the request's API key, and `query` follows its path's "?".
std::string stored_response_json(ResponseStore& store, std::string_view id, std::string_view key,
                                 std::string_view query);
std::string input_items_json(ResponseStore& store, std::string_view id, std::string_view key, std::string_view query);
std::string delete_response_json(ResponseStore& store, std::string_view id, std::string_view key);

}  // namespace moebius
