#include "frontend/openai/logprobs.h"

#include <algorithm>
#include <vector>

#include "frontend/generation/reply_format.h"
#include "text/token_offsets.h"

namespace moebius {
namespace {

struct Entry {
  TokenId token;
  const OutputToken* scores;  // nothing predicts the prompt's first token
};

std::span<const TokenLogprob> likeliest(const OutputToken& scores, int count) {
  return std::span(scores.top).first(std::min<std::size_t>(scores.top.size(), count));
}

}  // namespace

void LogprobsWriter::write_for_completion(JsonWriter& json, std::span<const TokenId> echoed, std::string_view text,
                                          std::span<const Piece> pieces) {
  std::vector<Entry> entries;
  if (!echoed.empty()) {
    entries.push_back({echoed.front(), nullptr});
  }
  for (const Piece& piece : pieces) {
    for (const OutputToken& scores :
         std::span(piece.output.prompt).first(echoed.empty() ? 0 : piece.output.prompt.size())) {
      entries.push_back({scores.token, &scores});
    }
    if (const auto& scores = piece.output.token) {
      entries.push_back({scores->token, &*scores});
    }
  }

  const auto column = [&](std::string_view name, auto write) {
    json.key(name).begin_array();
    std::ranges::for_each(entries, write);
    json.end_array();
  };
  json.begin_object();
  column("tokens", [&](const Entry& entry) { json.string(name_of(entry.token)); });
  column("token_logprobs", [&](const Entry& entry) {
    entry.scores == nullptr ? json.null() : json.number(finite_logprob(entry.scores->logprob));
  });
  column("top_logprobs", [&](const Entry& entry) {
    if (entry.scores == nullptr) {
      json.null();
    } else {
      write_top_map(json, *entry.scores);
    }
  });
  json.key("text_offset").begin_array();
  for (const std::size_t offset : advance_offsets(echoed, text, pieces)) {
    json.number(offset);
  }
  json.end_array().end_object();
}

std::vector<std::size_t> LogprobsWriter::advance_offsets(std::span<const TokenId> echoed, std::string_view text,
                                                         std::span<const Piece> pieces) {
  std::vector<std::size_t> offsets(echoed.size());
  if (!echoed.empty() && tokenizer_ != nullptr) {
    for (const Piece& piece : pieces) {
      text.remove_suffix(piece.text.size());
    }
    offsets = token_offsets(*tokenizer_, echoed, text);
    echoed_characters_ = count_characters(text);
  }
  for (const Piece& piece : pieces) {
    if (piece.output.token) {
      offsets.push_back(echoed_characters_ + generated_.begun());
      generated_.push(piece.bytes);
    }
  }
  return offsets;
}

void LogprobsWriter::write_for_chat(JsonWriter& json, std::span<const Piece> pieces) const {
  json.begin_object().key("content").begin_array();
  for (const Piece& piece : pieces) {
    if (piece.output.token) {
      write_chat_entry(json, piece);
    }
  }
  json.end_array().end_object();
}

void LogprobsWriter::write_chat_entry(JsonWriter& json, const Piece& piece) const {
  const OutputToken& chosen = *piece.output.token;
  write_chat_members(json.begin_object(), {chosen.token, chosen.logprob}, piece.bytes);
  json.key("top_logprobs").begin_array();
  for (const TokenLogprob& scored : likeliest(chosen, top_)) {
    write_chat_members(json.begin_object(), scored, bytes_of(scored.token));
    json.end_object();
  }
  json.end_array().end_object();
}

// A token's rank is known only if it is among the likeliest.
void LogprobsWriter::write_for_prompt(JsonWriter& json, const Output& first, int top) const {
  const auto write = [&](TokenLogprob scored, std::ptrdiff_t rank, bool is_ranked) {
    json.key(std::to_string(scored.token)).begin_object().key("logprob").number(finite_logprob(scored.logprob));
    is_ranked ? json.key("rank").number(rank) : json.key("rank").null();
    json.key("decoded_token").string(name_of(scored.token)).end_object();
  };
  json.begin_array().null();
  for (const OutputToken& given : first.prompt) {
    const auto found = std::ranges::find(given.top, given.token, &TokenLogprob::token);
    json.begin_object();
    write({given.token, given.logprob}, found - given.top.begin() + 1, found != given.top.end());
    std::ptrdiff_t rank = 0;
    for (const TokenLogprob& other : likeliest(given, top)) {
      ++rank;
      if (other.token != given.token) {
        write(other, rank, true);
      }
    }
    json.end_object();
  }
  json.end_array();
}

std::string_view LogprobsWriter::bytes_of(TokenId token) const {
  return tokenizer_ == nullptr ? std::string_view() : tokenizer_->token_bytes(token);
}

std::string LogprobsWriter::name_of(TokenId token) const {
  return tokens_as_ids_ ? "token_id:" + std::to_string(token) : to_valid_utf8(bytes_of(token));
}

// The likeliest tokens and the chosen one. Parts of characters all read U+FFFD, and only the likeliest gets that key.
void LogprobsWriter::write_top_map(JsonWriter& json, const OutputToken& chosen) const {
  std::vector<std::string> written;
  const auto write = [&](TokenLogprob scored) {
    std::string name = name_of(scored.token);
    if (std::ranges::find(written, name) == written.end()) {
      json.key(name).number(finite_logprob(scored.logprob));
      written.push_back(std::move(name));
    }
  };
  json.begin_object();
  std::ranges::for_each(likeliest(chosen, top_), write);
  write({chosen.token, chosen.logprob});
  json.end_object();
}

void LogprobsWriter::write_chat_members(JsonWriter& json, TokenLogprob scored, std::string_view bytes) const {
  json.key("token").string(name_of(scored.token)).key("logprob").number(finite_logprob(scored.logprob));
  json.key("bytes").begin_array();
  for (const char byte : bytes) {
    json.number(static_cast<unsigned char>(byte));
  }
  json.end_array();
}

}  // namespace moebius
