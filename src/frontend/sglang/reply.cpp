#include "frontend/sglang/reply.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "frontend/generation/weight_versions.h"
#include "frontend/json/json_writer.h"
#include "frontend/sglang/base64.h"

namespace moebius {
namespace {

// A list that is formatted as it grows, so that repeating it in every event costs only a copy.
class FormattedList {
 public:
  JsonWriter next() { return JsonWriter(items_.append(items_.empty() ? "" : ",")); }
  void write(JsonWriter& json) const { json.begin_array().raw(items_).end_array(); }

 private:
  std::string items_;
};

class SglangFormat final : public ReplyFormat {
 public:
  SglangFormat(const ServedModel& model, std::vector<SglangPrompt> prompts, SglangReplyOptions options)
      : model_(model), prompts_(std::move(prompts)), options_(std::move(options)) {
    for (const SglangPrompt& prompt : prompts_) {
      choices_.insert(choices_.end(), options_.samples, {.prompt = &prompt});
    }
  }

  void identify(std::string_view request_id) override { request_id_ = request_id; }

  [[nodiscard]] bool repeats_prompt() const override { return options_.prompt_ids; }

  std::string whole(std::span<const std::vector<Piece>> choices) override {
    std::string out = options_.is_list ? "[" : "";
    JsonWriter json(out);
    for (int index = 0; index < std::ssize(choices); ++index) {
      for (const Piece& piece : choices[index]) {
        add(choices_[index], piece);
      }
      write_choice(json, index, &choices[index].back());
    }
    return std::move(out.append(options_.is_list ? "]" : ""));
  }

  void append_events(int index, const Piece& piece, std::string& events) override {
    Choice& choice = choices_[index];
    add(choice, piece);
    if (piece.output.finish) {
      choice.due = false;
      append_event(index, &piece, events);
    } else if (choice.tokens >= choice.next_event_at && !std::exchange(choice.due, true)) {
      due_.push_back(index);
    }
  }

  // Only the newest state of a choice is worth sending.
  void append_gathered_events(std::string& events) override {
    for (const int index : std::exchange(due_, {})) {
      if (Choice& choice = choices_[index]; std::exchange(choice.due, false)) {
        choice.next_event_at = choice.tokens + options_.stream_interval;
        append_event(index, nullptr, events);
      }
    }
  }

  void append_last_events(std::string& /*events*/) override {}

 private:
  struct Scores {
    FormattedList chosen;
    FormattedList top;
    FormattedList named;
  };

  struct Choice {
    const SglangPrompt* prompt;
    std::string text;
    FormattedList ids;
    Scores input;
    Scores output;
    KeptSets kept;
    WeightVersions versions;
    std::size_t tokens = 0;
    std::size_t next_event_at = 1;
    int cached_tokens = 0;
    bool due = false;
  };

  void add(Choice& choice, const Piece& piece) const {
    const Output& output = piece.output;
    if (choice.prompt->logprobs && choice.tokens == 0 && (output.token || output.finish != Finish::kCancelled)) {
      add_prompt_scores(choice, output.prompt);
    }
    choice.text += piece.text;
    choice.cached_tokens += output.cached_tokens;
    choice.versions.add(output);
    if (output.token) {
      ++choice.tokens;
      choice.ids.next().number(output.token->token);
      if (choice.prompt->logprobs) {
        add_scores(choice.output, *output.token);
      }
      if (choice.prompt->kept.wanted() != KeptTokens::kNone) {
        choice.kept.add(*output.token->lists);
      }
    }
  }

  // As in SGLang, the first entry has no logprob, wherever in the prompt it is. `scored` begins at position 1.
  void add_prompt_scores(Choice& choice, std::span<const OutputToken> scored) const {
    const std::size_t from = choice.prompt->logprobs_from;
    if (from < choice.prompt->tokens.size()) {
      write_entry(choice.input.chosen.next(), choice.prompt->tokens[from], std::nullopt);
      choice.input.top.next().null();
      choice.input.named.next().null();
    }
    for (const OutputToken& token : scored.subspan(std::min(from, scored.size()))) {
      add_scores(choice.input, token);
    }
  }

  void add_scores(Scores& scores, const OutputToken& token) const {
    write_entry(scores.chosen.next(), token.token, token.logprob);
    if (!token.top.empty()) {
      write_entries(scores.top.next(), token.top);
    }
    if (token.lists && !token.lists->named.empty()) {
      write_entries(scores.named.next(), token.lists->named);
    }
  }

  void write_entries(JsonWriter json, std::span<const TokenLogprob> entries) const {
    FormattedList list;
    for (const TokenLogprob& scored : entries) {
      write_entry(list.next(), scored.token, scored.logprob);
    }
    list.write(json);
  }

  void write_entry(JsonWriter json, TokenId token, std::optional<float> logprob) const {
    json.begin_array();
    logprob ? json.number(finite_logprob(*logprob)) : json.null();
    json.number(token);
    const bool has_text = options_.text_in_logprobs && model_.tokenizer;
    has_text ? json.string(to_valid_utf8(model_.tokenizer->token_bytes(token))) : json.null();
    json.end_array();
  }

  void append_event(int index, const Piece* last, std::string& events) const {
    JsonWriter json(events.append("data: "));
    write_choice(json, index, last);
    events += "\n\n";
  }

  // `last` is the piece that ended the choice, if one has.
  void write_choice(JsonWriter& json, int index, const Piece* last) const {
    const Choice& choice = choices_[index];
    const SglangPrompt& prompt = *choice.prompt;
    json.begin_object().key("text").string(choice.text);
    choice.ids.write(json.key("output_ids"));
    if (options_.prompt_ids) {
      json.key("prompt_token_ids").numbers(prompt.tokens);
    }
    if (options_.is_list) {
      json.key("index").number(index);
    }
    json.key("meta_info").begin_object().key("id").string(options_.names[index].within(request_id_));
    json.key("prompt_tokens").number(prompt.tokens.size()).key("completion_tokens").number(choice.tokens);
    json.key("cached_tokens").number(choice.cached_tokens).key("weight_version").string(choice.versions.last());
    choice.versions.write_spans(json.key("weight_versions"));
    if (prompt.logprobs) {
      choice.input.chosen.write(json.key("input_token_logprobs"));
      choice.output.chosen.write(json.key("output_token_logprobs"));
      json.key("output_token_logprobs_length").number(choice.tokens);
    }
    if (prompt.top_logprobs) {
      choice.input.top.write(json.key("input_top_logprobs"));
      choice.output.top.write(json.key("output_top_logprobs"));
    }
    if (prompt.named_logprobs) {
      choice.input.named.write(json.key("input_token_ids_logprobs"));
      choice.output.named.write(json.key("output_token_ids_logprobs"));
    }
    choice.kept.write(json, prompt.kept);
    json.key("finish_reason");
    if (last == nullptr) {
      json.null();
    } else {
      write_finish(json, choice, *last);
      write_routed_experts(json, choice, last->output.routed_experts);
      json.key("e2e_latency").number(now_seconds() - begun_at_);
    }
    json.end_object().end_object();
  }

  void write_finish(JsonWriter& json, const Choice& choice, const Piece& last) const {
    json.begin_object().key("type").string(reason_for(*last.output.finish));
    if (last.output.finish == Finish::kLength) {
      json.key("length").number(choice.tokens);
    } else if (last.output.finish == Finish::kCancelled) {
      // AReaL looks for the first of these.
      json.key("message").string(choice.tokens == 0 ? "Abort before prefill" : "Aborted");
    } else if (!last.stop.empty()) {
      json.key("matched").string(last.stop);
    } else if (last.output.token) {
      json.key("matched").number(last.output.token->token);
    }
    json.end_object();
  }

  // The engine may have run on past a stop string, and then has more rows than the reply.
  void write_routed_experts(JsonWriter& json, const Choice& choice, std::span<const ExpertId> routes) const {
    if (!routes.empty()) {
      const std::size_t row = std::size_t{1} * model_.spec.own_layers() * model_.spec.experts_per_token;
      routes = routes.first(std::min(routes.size(), (choice.prompt->tokens.size() + choice.tokens - 1) * row));
      routes = routes.subspan(std::min(routes.size(), choice.prompt->routed_experts_from * row));
      const std::vector<std::int32_t> wide(routes.begin(), routes.end());
      write_base64(json.key("routed_experts"), std::as_bytes(std::span(wide)));
    }
  }

  const ServedModel& model_;
  const std::vector<SglangPrompt> prompts_;
  const SglangReplyOptions options_;
  const double begun_at_ = now_seconds();
  std::string request_id_;
  std::vector<Choice> choices_;
  std::vector<int> due_;
};

}  // namespace

std::unique_ptr<ReplyFormat> make_generate_format(const ServedModel& model, std::vector<SglangPrompt> prompts,
                                                  SglangReplyOptions options) {
  return std::make_unique<SglangFormat>(model, std::move(prompts), std::move(options));
}

}  // namespace moebius
