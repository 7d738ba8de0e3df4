// Runs a file of requests, many at once, and writes their results in the file's order.
#pragma once

#include <functional>
#include <string_view>

#include "cli/generate/local_client.h"
#include "cli/generate/request_file.h"

namespace moebius {

// `write` gets a whole line for each request. If any of them failed, it throws an Error after the last.
void generate_file(LocalClient& client, RequestFile& file, const std::function<void(std::string_view)>& write);

}  // namespace moebius
