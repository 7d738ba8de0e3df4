// What a request asks of a model's reasoning, in any client's spelling, and how to ask the model's template for it.
#pragma once

#include <optional>
#include <string>

#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/served_model.h"
#include "text/reasoning_parser.h"

namespace moebius {

// Its methods throw an ApiError that says what is wrong.
class ReasoningWish {
 public:
  // `model` must have a template.
  ReasoningWish(const RequestFields& fields, const ServedModel& model);

  // Writes the template's variables, as members of an object. The request's `chat_template_kwargs` are to follow.
  void write_settings(JsonWriter& json) const;

  // `phase` is the one that the rendered prompt has led to.
  void require_granted(ReasoningPhase phase) const;
  // Whether the request turns reasoning off, and the prompt leaves the model free to begin it.
  [[nodiscard]] bool forbids_reasoning(ReasoningPhase phase) const;

 private:
  void read(const RequestFields& fields);

  const ServedModel& model_;
  const ChatTemplate& template_;
  std::string field_;  // that has the wish, if any
  bool wanted_ = false;
  std::optional<std::string> effort_;
  std::optional<bool> own_switch_;  // in `chat_template_kwargs`
  bool overruled_ = false;          // by those
};

}  // namespace moebius
