// GET and POST /layout: see the engine's layout and load, pin a layout, or hand control back to the policy.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "engine/engine.h"
#include "frontend/json/json_writer.h"
#include "http/server.h"

namespace moebius {

void write_switch(JsonWriter& json, const SwitchReport& report);
std::string layout_json(const EngineStatus& status);

// Answers once the layout is as `body` asks, or with a 409 and the reason why not. If it throws, nothing was sent.
void change_layout(Engine& engine, std::string_view body, const std::shared_ptr<Responder>& responder);

}  // namespace moebius
