#include "frontend/responses/retrieval.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "frontend/json/api_error.h"
#include "frontend/json/query.h"

namespace moebius {
namespace {

constexpr int kUsualPageItems = 20;
constexpr int kMaxPageItems = 100;

int read_page_items(std::string_view query) {
  int items = kUsualPageItems;
  if (const auto given = query_value(query, "limit")) {
    const char* const begin = given->data();
    const char* const end = begin + given->size();
    if (std::from_chars(begin, end, items) != std::from_chars_result{end} || items < 1 || items > kMaxPageItems) {
      throw ApiError::in_field("limit", "must be an integer from 1 to " + std::to_string(kMaxPageItems));
    }
  }
  return items;
}

ApiError missing_response(const ResponseStore& store, std::string_view id) {
  return {HttpStatus::kNotFound, "the response " + store.explain_absence(id), "response_id", "response_not_found"};
}

std::shared_ptr<const StoredResponse> require_response(ResponseStore& store, std::string_view id,
                                                       std::string_view key) {
  auto response = store.find(id, key);
  if (!response) {
    throw missing_response(store, id);
  }
  return response;
}

}  // namespace

std::string stored_response_json(ResponseStore& store, std::string_view id, std::string_view key,
                                 std::string_view query) {
  if (query_value(query, "stream").value_or("false") != "false") {
    throw ApiError::in_field("stream", "is not supported: a stored response is returned whole");
  }
  return require_response(store, id, key)->json;
}

std::string input_items_json(ResponseStore& store, std::string_view id, std::string_view key, std::string_view query) {
  const int most = read_page_items(query);
  const std::string_view order = query_value(query, "order").value_or("desc");
  if (order != "asc" && order != "desc") {
    throw ApiError::in_field("order", R"(must be "asc" or "desc")");
  }
  const auto response = require_response(store, id, key);
  const std::size_t count = response->first_output;
  const auto item_at = [&](std::size_t place) -> const ConversationItem& {
    return *response->items[order == "asc" ? place : count - 1 - place];
  };

  // From the end, because an item may be there twice, and a client that pages must get past both.
  std::size_t first = 0;
  if (const auto after = query_value(query, "after")) {
    for (first = count; first > 0 && item_at(first - 1).id() != *after;) {
      --first;
    }
    if (first == 0) {
      throw ApiError::in_field("after", "must be the id of one of the response's input items");
    }
  }
  const std::size_t end = std::min(first + most, count);

  std::string out;
  JsonWriter json(out);
  json.begin_object().key("object").string("list").key("data").begin_array();
  for (std::size_t place = first; place < end; ++place) {
    json.raw(item_at(place).json());
  }
  json.end_array();
  first == end ? json.key("first_id").null() : json.key("first_id").string(item_at(first).id());
  first == end ? json.key("last_id").null() : json.key("last_id").string(item_at(end - 1).id());
  json.key("has_more").boolean(end < count).end_object();
  return out;
}

std::string delete_response_json(ResponseStore& store, std::string_view id, std::string_view key) {
  if (!store.erase(id, key)) {
    throw missing_response(store, id);
  }
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("id").string(id).key("object").string("response").key("deleted").boolean(true).end_object();
  return out;
}

}  // namespace moebius
