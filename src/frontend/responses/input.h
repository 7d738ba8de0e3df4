// Reads the conversation of a request for a response: the stored one that it continues, and its own `input`.
#pragma once

#include <cstddef>
#include <string_view>

#include "frontend/json/request_fields.h"
#include "frontend/responses/store.h"
#include "frontend/translation/conversation.h"

namespace moebius {

// Adds them to `conversation`, and returns their items. `key` is the request's API key. New items take their ids
// from `response_id`. Throws an ApiError that says what is wrong.
ConversationItems read_response_input(const RequestFields& fields, ResponseStore& store, std::string_view key,
                                      std::string_view response_id, Conversation& conversation);

// How much of the store that would read. It parses none of that, and so is quick.
std::size_t stored_input_bytes(const RequestFields& fields, ResponseStore& store, std::string_view key);

}  // namespace moebius
