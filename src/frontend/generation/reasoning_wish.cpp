#include "frontend/generation/reasoning_wish.h"

#include <string_view>

#include "frontend/json/api_error.h"
#include "text/reasoning_effort.h"

namespace moebius {
namespace {

// DeepSeek's and Kimi's name for `enable_thinking`.
bool has_thinking_switch(const ChatTemplate& chat_template) { return chat_template.mentions(" thinking is defined"); }

bool has_kind(const RequestFields& fields, std::string_view name, JsonKind kind) {
  const Json* given = fields.find(name);
  return given != nullptr && kind_of(*given) == kind;
}

}  // namespace

ReasoningWish::ReasoningWish(const RequestFields& fields, const ServedModel& model)
    : model_(model), template_(*model.chat_template) {
  read(fields);
  const RequestFields own = fields.object("chat_template_kwargs");
  if (has_kind(own, "enable_thinking", JsonKind::kBoolean)) {
    own_switch_ = own.flag("enable_thinking");
  }
  overruled_ = own.find("enable_thinking") != nullptr ||
               (own.find("thinking") != nullptr && has_thinking_switch(template_)) ||
               (own.find("reasoning_effort") != nullptr && template_.mentions("reasoning_effort"));
}

// OpenAI's spelling, Qwen's, DeepSeek's and OpenRouter's.
void ReasoningWish::read(const RequestFields& fields) {
  const auto settings = [&fields](std::string_view name) {
    return has_kind(fields, name, JsonKind::kObject) ? fields.object(name) : RequestFields(empty_object());
  };
  const RequestFields nested = settings("reasoning");
  const bool is_nested = fields.find("reasoning_effort") == nullptr;
  effort_ = is_nested ? nested.string("effort") : fields.string("reasoning_effort");
  if (fields.find("enable_thinking") != nullptr) {
    field_ = "enable_thinking";
    wanted_ = fields.flag(field_);
  } else if (effort_) {
    field_ = is_nested ? "reasoning.effort" : "reasoning_effort";
    wanted_ = effort_ != "none";
  } else if (nested.find("enabled") != nullptr) {
    field_ = "reasoning.enabled";
    wanted_ = nested.flag("enabled");
  } else if (const auto type = settings("thinking").string("type")) {
    field_ = "thinking.type";
    wanted_ = type != "disabled";
  }
}

void ReasoningWish::write_settings(JsonWriter& json) const {
  if (field_.empty() && !own_switch_) {
    return;
  }
  const bool wanted = own_switch_.value_or(wanted_);
  json.key("enable_thinking").boolean(wanted);
  // A template that knows both names derives this one.
  if (has_thinking_switch(template_) && !template_.mentions("enable_thinking")) {
    json.key("thinking").boolean(wanted);
  }
  if (const std::optional<std::string_view> effort = effort_for(template_, wanted, effort_)) {
    json.key("reasoning_effort").string(*effort);
  }
}

// A template's mention of <think> may only be to strip it from earlier turns. Its prompt shows whether the model must
// reason.
void ReasoningWish::require_granted(ReasoningPhase phase) const {
  if (field_.empty() || overruled_ || template_.mentions("enable_thinking") || has_thinking_switch(template_)) {
    return;
  }
  const ReasoningFormat* format = model_.syntax.reasoning;
  const bool must_reason = phase == ReasoningPhase::kOpened || (phase == ReasoningPhase::kUndecided && format->header);
  const bool lacks_effort = field_ == "reasoning_effort" && format == nullptr && !template_.mentions(field_);
  if (wanted_ ? lacks_effort : must_reason) {
    throw ApiError::in_field(field_, wanted_ ? "cannot be used: this model's chat template has no such setting"
                                             : "cannot be used to turn reasoning off: this model always reasons");
  }
}

// In a format with headers, the marker that opens the reasoning opens the answer too.
bool ReasoningWish::forbids_reasoning(ReasoningPhase phase) const {
  return !field_.empty() && !wanted_ && !overruled_ && phase == ReasoningPhase::kUndecided &&
         !model_.syntax.reasoning->header;
}

}  // namespace moebius
