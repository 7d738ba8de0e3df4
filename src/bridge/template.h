// The C interface of template.rs.
#pragma once

#include "bridge/bridge.h"

namespace moebius::bridge {

struct TemplatesHandle;

extern "C" {

// Takes JSON objects: templates by name, and the values of variables that a render leaves out.
bool moebius_templates_open(Bytes sources_json, Bytes defaults_json, TemplatesHandle** opened, Reply reply);
void moebius_templates_close(TemplatesHandle* templates);
// Renders "tool_use" if there is one and the variables have tools, else "default".
bool moebius_templates_render(const TemplatesHandle* templates, Bytes variables_json, Reply reply);

}  // extern "C"

}  // namespace moebius::bridge
