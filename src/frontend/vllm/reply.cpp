#include "frontend/vllm/reply.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "frontend/generation/weight_versions.h"
#include "frontend/json/json_writer.h"
#include "frontend/openai/logprobs.h"

namespace moebius {
namespace {

// vLLM named tokens by `token` up to 0.31, and by `token_id` since. Trainers expect the form of the vLLM that they have
// installed, so both are here.
void write_ranked(JsonWriter& json, TokenLogprob scored, const OutputToken& among) {
  json.key("token_id").number(scored.token).key("token").string("token_id:" + std::to_string(scored.token));
  json.key("logprob").number(finite_logprob(scored.logprob)).key("rank");
  const auto found = std::ranges::find(among.top, scored.token, &TokenLogprob::token);
  found == among.top.end() ? json.null() : json.number(found - among.top.begin() + 1);
}

// Its alternatives begin with the token itself.
void write_token_entry(JsonWriter& json, const OutputToken& token, int alternatives) {
  const TokenLogprob own{token.token, token.logprob};
  write_ranked(json.begin_object(), own, token);
  write_ranked(json.key("top_logprobs").begin_array().begin_object(), own, token);
  json.end_object();
  for (const TokenLogprob& other : std::span(token.top).first(alternatives)) {
    if (other.token != token.token) {
      write_ranked(json.begin_object(), other, token);
      json.end_object();
    }
  }
  json.end_array().end_object();
}

class TokensFormat final : public ReplyFormat {
 public:
  TokensFormat(const ServedModel& model, TokensReplyOptions options)
      : model_(model), options_(std::move(options)), choices_(options_.samples) {}

  void identify(std::string_view request_id) override {
    id_ = options_.id.empty() ? to_valid_utf8(request_id) : options_.id;
  }

  [[nodiscard]] bool repeats_prompt() const override { return false; }

  std::string whole(std::span<const std::vector<Piece>> choices) override {
    std::string out;
    JsonWriter json(out);
    begin_reply(json);
    for (int index = 0; index < std::ssize(choices); ++index) {
      write_choice(json, index, choices[index]);
    }
    end_choices(json, choices.front().front());
    write_usage(json);
    json.end_object();
    return out;
  }

  void append_events(int index, const Piece& piece, std::string& events) override {
    JsonWriter json(events.append("data: "));
    begin_reply(json);
    write_choice(json, index, {&piece, 1});
    end_choices(json, piece);
    json.end_object();
    events += "\n\n";
  }

  void append_last_events(std::string& events) override {
    if (options_.usage_chunk) {
      JsonWriter json(events.append("data: "));
      begin_reply(json);
      write_usage(json.end_array());
      json.end_object();
      events += "\n\n";
    }
  }

 private:
  struct Choice {
    WeightVersions versions;
    int cached_tokens = 0;
  };

  void begin_reply(JsonWriter& json) const {
    json.begin_object().key("request_id").string(id_).key("model").string(model_.name).key("choices").begin_array();
  }

  void end_choices(JsonWriter& json, const Piece& first) {
    json.end_array();
    if (options_.prompt_logprobs && first.output.token && !std::exchange(scored_prompt_, true)) {
      LogprobsWriter(model_.tokenizer, false, 0)
          .write_for_prompt(json.key("prompt_logprobs"), first.output, *options_.prompt_logprobs);
    }
  }

  void write_choice(JsonWriter& json, int index, std::span<const Piece> pieces) {
    Choice& choice = choices_[index];
    for (const Piece& piece : pieces) {
      choice.versions.add(piece.output);
      choice.cached_tokens += piece.output.cached_tokens;
      completion_tokens_ += piece.output.token ? 1 : 0;
    }
    const auto list = [&](std::string_view name, const auto& write) {
      json.key(name).begin_array();
      for (const Piece& piece : pieces) {
        if (piece.output.token) {
          write(*piece.output.token);
        }
      }
      json.end_array();
    };

    json.begin_object().key("index").number(index);
    list("token_ids", [&](const OutputToken& token) { json.number(token.token); });
    if (options_.logprobs) {
      json.key("logprobs").begin_object();
      list("content", [&](const OutputToken& token) { write_token_entry(json, token, *options_.logprobs); });
      json.end_object();
    } else {
      json.key("logprobs").null();
    }
    if (options_.sampling_mask) {
      list("sampling_mask", [&](const OutputToken& token) { json.numbers(token.lists->kept); });
    } else {
      json.key("sampling_mask").null();
    }
    const std::optional<Finish> finish = pieces.back().output.finish;
    finish ? json.key("finish_reason").string(reason_for(*finish)) : json.key("finish_reason").null();
    json.key("weight_version").string(choice.versions.last());
    if (finish && choice.versions.several()) {
      choice.versions.write_spans(json.key("weight_versions"));
    }
    json.end_object();
  }

  void write_usage(JsonWriter& json) const {
    json.key("usage").begin_object().key("prompt_tokens").number(options_.prompt_tokens);
    json.key("completion_tokens").number(completion_tokens_);
    json.key("total_tokens").number(options_.prompt_tokens + completion_tokens_);
    json.key("prompt_tokens_details").begin_object().key("cached_tokens");
    json.number(std::ranges::min_element(choices_, {}, &Choice::cached_tokens)->cached_tokens)
        .end_object()
        .end_object();
  }

  const ServedModel& model_;
  const TokensReplyOptions options_;
  std::vector<Choice> choices_;
  std::string id_;
  std::size_t completion_tokens_ = 0;
  bool scored_prompt_ = false;
};

}  // namespace

std::unique_ptr<ReplyFormat> make_tokens_format(const ServedModel& model, TokensReplyOptions options) {
  return std::make_unique<TokensFormat>(model, std::move(options));
}

}  // namespace moebius
