#include "server/monitor/page.h"

#include <charconv>

#include "frontend/json/api_error.h"
#include "server/admin/layout_control.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;

// It loads nothing, talks only to this server, cannot be framed, and cannot turn a string into markup.
constexpr std::string_view kPageFields =
    "Content-Type: text/html; charset=utf-8\r\n"
    "Cache-Control: no-cache\r\n"
    "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'\r\n";

double read_since(std::string_view query) {
  constexpr std::string_view kName = "since=";
  const char* end = query.data() + query.size();
  double since = 0.0;
  if (!query.empty() && (!query.starts_with(kName) ||
                         std::from_chars(query.data() + kName.size(), end, since) != std::from_chars_result{end})) {
    throw ApiError::in_field("since", "must be a number of seconds, and is the only parameter");
  }
  return since;
}

std::string_view state_of(const Service& service, const EngineStatus& status) {
  if (status.failure || service.draining) {
    return status.failure ? "failed" : "draining";
  }
  if (status.unavailable_reason) {
    return status.damaged ? "damaged" : "asleep";
  }
  if (status.updating) {
    return "updating";
  }
  return status.paused ? "paused" : "serving";
}

}  // namespace

void send_page(HttpResponder& responder) {
  responder.respond_as(HttpStatus::kOk, std::string(kPageFields), std::string(kPage));
}

std::string stats_json(const Service& service, std::string_view query) {
  const double since = read_since(query);
  const EngineStatus status = service.engine->status();
  const ServedModel& model = service.model;
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("model").string(model.name);
  json.key("prompts").string(model.chat_template ? "chat" : model.tokenizer ? "text" : "token_ids");
  json.key("max_model_len").number(service.engine->capacity().max_request_tokens);
  json.key("switching").boolean(service.engine->capacity().switches());
  json.key("state").string(state_of(service, status)).key("failure");
  status.failure ? json.string(to_valid_utf8(*status.failure)) : json.null();
  json.key("status").raw(layout_json(status)).key("thresholds");
  if (status.thresholds) {
    json.begin_object().key("high").number(status.thresholds->high).key("low").number(status.thresholds->low);
    json.end_object();
  } else {
    json.null();
  }
  json.key("kv_share_by_rank").begin_array();
  for (int rank = 0; rank < service.engine->capacity().ranks; ++rank) {
    json.number(status.kv_share_by_rank.at(rank));
  }
  json.end_array();
  service.history.write(json, since);
  json.end_object();
  return out;
}

}  // namespace moebius
