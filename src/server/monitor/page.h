// The page at `/`, whose sources are in page/, and the numbers that it draws.
#pragma once

#include <string>
#include <string_view>

#include "http/server.h"
#include "server/service.h"

namespace moebius {

void send_page(HttpResponder& responder);

// The answer to GET /stats. Throws an ApiError unless `query` is empty or "since=SECONDS".
std::string stats_json(const Service& service, std::string_view query);

}  // namespace moebius
