#include "text/own_templates.h"

#include <algorithm>
#include <array>

namespace moebius {
namespace {

// Defines a string for each file, named after it.
#include "templates.inc"

struct Prelude {
  std::array<std::string_view, 2> signs;  // it runs before a template that has them all
  std::string_view unless;
  std::string_view variables;  // that it needs itself
  std::string_view source;
};

constexpr auto kPreludes = std::to_array<Prelude>({
    {.signs = {"tools_ts_str"}, .source = kimi_tools},
    {.signs = {"<|channel|>", "message.tool_calls[0]"}, .source = harmony_messages},
    {.signs = {"<｜tool▁calls▁begin｜>", "```json"},
     .unless = "tools",
     .variables = R"({% set call_form = 'function<｜tool▁sep｜>tool_call_name\n```json\ntool_call_arguments\n```' %})"
                  "{% set call_joint = 'with a newline between them' %}",
     .source = deepseek_v3_tools},
    {.signs = {"<｜tool▁calls▁begin｜>"},
     .unless = "tools",
     .variables = "{% set call_form = 'tool_call_name<｜tool▁sep｜>tool_call_arguments' %}"
                  "{% set call_joint = 'directly without separators or spaces' %}",
     .source = deepseek_v3_tools},
});

}  // namespace

std::optional<std::string_view> own_template_for(std::string_view model_type) {
  return model_type == "deepseek_v32" ? std::optional(deepseek_v32) : std::nullopt;
}

std::string with_prelude(const std::string& source) {
  const auto has = [&](std::string_view text) { return source.find(text) != std::string::npos; };
  for (const Prelude& prelude : kPreludes) {
    if (std::ranges::all_of(prelude.signs, has) && (prelude.unless.empty() || !has(prelude.unless))) {
      // The empty expression keeps the whitespace on each side of it from the other's tags.
      return std::string(prelude.variables).append(prelude.source).append("{{- '' }}").append(source);
    }
  }
  return source;
}

}  // namespace moebius
