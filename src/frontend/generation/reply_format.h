// How a dialect formats a reply. A format only builds strings: it knows no thread, connection or engine.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation/reply_decoder.h"
#include "frontend/json/api_error.h"

namespace moebius {

// As `finish_reason` has it in every dialect.
inline std::string_view reason_for(Finish finish) {
  constexpr auto kReasons = std::to_array<std::string_view>({"stop", "length", "abort", "error"});
  return kReasons.at(static_cast<std::size_t>(finish));
}

// With OpenAI's stand-in for an impossible token.
inline float finite_logprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999.0F; }

// After identify(), a reply uses whole() once, or else append_events() for each piece and then append_last_events(),
// or append_error() if it fails. One thread at a time calls it.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  // `request_id` may be empty.
  virtual void identify(std::string_view request_id) = 0;
  // Whether the reply has the prompts in it, as text or as ids.
  [[nodiscard]] virtual bool repeats_prompt() const = 0;

  [[nodiscard]] virtual std::string whole(std::span<const std::vector<Piece>> choices) = 0;
  virtual void append_events(int choice, const Piece& piece, std::string& events) = 0;
  // Comes between pieces, whenever the events so far are about to be sent to a client that keeps up.
  virtual void append_gathered_events(std::string& /*events*/) {}
  virtual void append_last_events(std::string& events) = 0;

  [[nodiscard]] virtual ErrorForm error_form() const { return ErrorForm::kOpenAi; }
  virtual void append_error(const ApiError& error, std::string& events) {
    events.append("data: ").append(error.json(error_form())).append("\n\n");
  }
  // What ends every stream, whether or not it failed.
  [[nodiscard]] virtual std::string_view terminator() const { return "data: [DONE]\n\n"; }
};

}  // namespace moebius
