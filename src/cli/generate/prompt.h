// Runs one prompt, and writes the reply's text as it comes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "cli/generate/local_client.h"

namespace moebius {

// `given`, or else standard input without its last line ending. Throws an Error if that is empty or not UTF-8.
std::string take_prompt(const std::optional<std::string>& given);

// `fields` is a JSON object of the request's other fields. Throws an Error if the request fails.
void generate_prompt(LocalClient& client, Endpoint endpoint, const std::string& prompt, const std::string& fields,
                     const std::function<void(std::string_view)>& write);

}  // namespace moebius
