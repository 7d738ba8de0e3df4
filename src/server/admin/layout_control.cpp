#include "server/admin/layout_control.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "frontend/json/api_error.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"

namespace moebius {
namespace {

std::optional<Layout> read_layout(std::string_view body) {
  const Json json = parse_request_body(body);
  const RequestFields fields(json);
  const std::optional<std::string> asked = fields.string("layout");
  for (const Layout layout : {Layout::kTp, Layout::kEp}) {
    if (asked == name(layout)) {
      return layout;
    }
  }
  if (asked != "auto") {
    fields.reject("layout", R"(must be "tp", "ep" or "auto")");
  }
  return std::nullopt;
}

}  // namespace

void write_switch(JsonWriter& json, const SwitchReport& report) {
  json.begin_object().key("from").string(name(report.from)).key("to").string(name(report.to));
  json.key("reason").string(report.reason).key("requests").number(report.requests);
  json.key("weight_bytes").number(report.cost.weight_bytes).key("kv_bytes").number(report.cost.kv_bytes);
  json.key("plan_seconds").number(report.plan_seconds).key("tables_seconds").number(report.cost.tables_seconds);
  json.key("weights_seconds").number(report.cost.weights_seconds).key("kv_seconds").number(report.cost.kv_seconds);
  json.key("total_seconds").number(report.total_seconds).key("moves").number(report.moves);
  json.key("elapsed_seconds").number(report.elapsed_seconds).end_object();
}

std::string layout_json(const EngineStatus& status) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("layout").string(name(status.layout, status.rolling));
  json.key("pinned").boolean(status.pinned);
  json.key("running").number(status.running).key("waiting").number(status.waiting);
  json.key("kv_pages_used").number(status.kv_pages_used).key("kv_pages_total").number(status.kv_pages_total);
  json.key("steps").number(status.steps).key("generated_tokens").number(status.generated_tokens);
  json.key("preemptions").number(status.preemptions).key("switches").number(status.switches);
  json.key("kv_pages_cached").number(status.kv_pages_cached).key("paused").boolean(status.paused);
  json.key("weight_version").string(*status.weight_version).key("hindrance");
  status.unavailable_reason ? json.string(*status.unavailable_reason) : json.null();
  json.key("last_switch");
  if (status.last_switch) {
    write_switch(json, *status.last_switch);
  } else {
    json.null();
  }
  json.end_object();
  return out;
}

void change_layout(Engine& engine, std::string_view body, const std::shared_ptr<Responder>& responder) {
  engine.set_layout(read_layout(body), [&engine, responder](const std::optional<std::string>& refusal) {
    if (refusal) {
      ApiError(HttpStatus::kConflict, *refusal, "layout", "switch_refused").send(*responder);
    } else {
      responder->respond(HttpStatus::kOk, layout_json(engine.status()));
    }
  });
}

}  // namespace moebius
