// What the dialects share in turning a body into a GenerationRequest: refusals, seeds, grammars and the limits on its
// size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "frontend/generation/generation.h"
#include "frontend/grammar/answer_form.h"
#include "frontend/json/request_fields.h"

namespace moebius {

// A field that would change the reply and that we cannot honour, with the JSON of the values that ask for nothing.
struct Unsupported {
  std::string_view name;
  std::string_view neutral;
  std::string_view also_neutral;
};

// Throws an ApiError that names the first of `table` that asks for something.
void refuse(const RequestFields& fields, std::span<const Unsupported> table, std::string_view where = {});

std::uint64_t fresh_bits();

// A dialect's names for the fields that errors blame.
struct FieldNames {
  std::string_view logprobs;
  std::string_view max_tokens;
  std::string_view min_tokens;
};

// Its methods throw an ApiError that says what is wrong.
class RequestBuilder {
 public:
  RequestBuilder(const ServedModel& model, int max_model_len, const FieldNames& names)
      : model_(model), max_model_len_(max_model_len), names_(names) {}

  // Takes the form's constraint, if it has one, for the choices still to be added. `sampling` is where it came from.
  void constrain(AnswerForm form, const RequestFields& sampling);

  // Adds `samples` copies of `request` with this prompt, which came from `field`. With a seed, a prompt's samples are
  // the same whatever else is in the batch, and the first is that of n = 1.
  void add_choices(const Request& request, const std::vector<TokenId>& prompt, std::string_view field, int samples,
                   std::optional<std::uint64_t> seed);

  [[nodiscard]] const ServedModel& model() const { return model_; }

  GenerationRequest parsed;
  bool holds_streams = false;  // as a whole reply is held, because each event repeats all before it

 private:
  const ServedModel& model_;
  int max_model_len_;
  FieldNames names_;
  std::size_t prompt_tokens_ = 0;
  std::size_t prompt_logprobs_ = 0;
  std::size_t held_tokens_ = 0;
  std::size_t routes_ = 0;
};

// The items of field `name` if it is a batch, or else the field itself.
std::vector<const Json*> read_prompts(const RequestFields& fields, std::string_view name, int samples);

}  // namespace moebius
