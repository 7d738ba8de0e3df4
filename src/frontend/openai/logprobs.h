// The shapes of logprobs: OpenAI's parallel lists for completions and list of objects for chats, and vLLM's for
// prompts.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/generation/reply_decoder.h"
#include "frontend/json/json_writer.h"
#include "text/stream_decoder.h"
#include "text/tokenizer.h"

namespace moebius {

// One for each reply: text offsets run on from call to call.
class LogprobsWriter {
 public:
  // A token gets `top` alternatives, however many more the engine found for the prompt's sake.
  LogprobsWriter(const std::optional<Tokenizer>& tokenizer, bool tokens_as_ids, int top)
      : tokenizer_(tokenizer ? &*tokenizer : nullptr), tokens_as_ids_(tokens_as_ids || !tokenizer), top_(top) {}

  // If `echoed` is not empty, it is the prompt, whose scores are in the first piece. `text` is the choice's.
  void write_for_completion(JsonWriter& json, std::span<const TokenId> echoed, std::string_view text,
                            std::span<const Piece> pieces);
  void write_for_chat(JsonWriter& json, std::span<const Piece> pieces) const;
  // `piece` must have a token.
  void write_chat_entry(JsonWriter& json, const Piece& piece) const;
  // vLLM's `prompt_logprobs`, from a choice's first output, with `top` alternatives for each token.
  void write_for_prompt(JsonWriter& json, const Output& first, int top) const;

 private:
  std::vector<std::size_t> advance_offsets(std::span<const TokenId> echoed, std::string_view text,
                                           std::span<const Piece> pieces);
  [[nodiscard]] std::string_view bytes_of(TokenId token) const;
  [[nodiscard]] std::string name_of(TokenId token) const;
  void write_top_map(JsonWriter& json, const OutputToken& chosen) const;
  void write_chat_members(JsonWriter& json, TokenLogprob scored, std::string_view bytes) const;

  const Tokenizer* tokenizer_;
  bool tokens_as_ids_;
  int top_;
  std::size_t echoed_characters_ = 0;
  CharacterCounter generated_;
};

}  // namespace moebius
