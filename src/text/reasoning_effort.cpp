#include "text/reasoning_effort.h"

#include <algorithm>
#include <array>

namespace moebius {
namespace {

constexpr auto kClientEfforts = std::to_array<std::string_view>({"minimal", "low", "medium", "high", "xhigh", "max"});

struct EffortScale {
  std::string_view sign;  // of a template that has this scale
  std::array<std::string_view, kClientEfforts.size()> nearest;
  // If the effort is the template's only switch.
  std::string_view off;
  std::string_view on;
};

constexpr auto kEffortScales = std::to_array<EffortScale>({
    {"<|channel|>", {"low", "low", "medium", "high", "high", "high"}},                    // gpt-oss
    {"'no_think'", {"low", "low", "high", "high", "high", "high"}, "no_think", "high"},   // Hy3
    {"('xhigh', 'medium', 'low')", {"low", "low", "medium", "xhigh", "xhigh", "xhigh"}},  // Qwen3.8
});

}  // namespace

std::optional<std::string_view> effort_for(const ChatTemplate& chat_template, bool wants_reasoning,
                                           std::optional<std::string_view> effort) {
  const auto scale =
      std::ranges::find_if(kEffortScales, [&](const EffortScale& each) { return chat_template.mentions(each.sign); });
  if (scale == kEffortScales.end()) {
    return effort;
  }
  if (!scale->off.empty() && (!wants_reasoning || !effort || effort == "none")) {
    return wants_reasoning ? scale->on : scale->off;
  }
  const auto known = std::ranges::find(kClientEfforts, effort.value_or(""));
  return known == kClientEfforts.end() ? effort : scale->nearest.at(known - kClientEfforts.begin());
}

}  // namespace moebius
