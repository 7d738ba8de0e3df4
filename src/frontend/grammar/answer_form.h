// Reads what a request says about the form of its answer: tools, `tool_choice`, `response_format`, and vLLM's and
// SGLang's fields for structured output.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "frontend/grammar/grammar_cost.h"
#include "frontend/json/request_fields.h"
#include "frontend/model/served_model.h"
#include "text/guide.h"
#include "text/parameter_value.h"

namespace moebius {

struct AnswerForm {
  std::optional<Constraint> constraint;
  std::string field;  // that asked for it
  GrammarEstimate estimate;

  const ToolFormat* calls = nullptr;       // in which the answer may have them
  std::shared_ptr<const ToolTypes> types;  // if that format needs them
  bool only_one_call = false;
  bool named_tool = false;
  bool forbids_calls = false;  // though the conversation may have earlier ones to imitate
};

// Throws an Error that says what is wrong with the request. Whether a grammar compiles is not known yet.
AnswerForm read_answer_form(const RequestFields& fields, const ServedModel& model);

}  // namespace moebius
