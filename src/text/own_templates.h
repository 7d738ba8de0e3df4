// The Jinja in templates/, which does what some publishers do in Python or leave to the caller.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace moebius {

// For a family whose checkpoints have no template.
std::optional<std::string_view> own_template_for(std::string_view model_type);

// `source`, after whatever must run first to give it its variables as it needs them.
std::string with_prelude(const std::string& source);

}  // namespace moebius
