#include "frontend/openai/reply.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <utility>

#include "base/random.h"
#include "frontend/generation/weight_versions.h"
#include "frontend/json/json_writer.h"
#include "frontend/openai/logprobs.h"

namespace moebius {
namespace {

struct Formatting {
  bool chat;
  std::string_view id_prefix;
  std::string_view whole_object;
  std::string_view chunk_object;
};

constexpr Formatting kCompletion{false, "cmpl-", "text_completion", "text_completion"};
constexpr Formatting kChat{true, "chatcmpl-", "chat.completion", "chat.completion.chunk"};

std::string hex(std::uint64_t bits) {
  std::array<char, 16> digits{};
  const std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr);
  return std::string(digits.size() - text.size(), '0') + text;
}

// A whole reply and a chunk have one shape; they differ in how many pieces they cover.
class OpenAiFormat final : public ReplyFormat {
 public:
  OpenAiFormat(const Formatting& formatting, const ServedModel& model, std::vector<OpenAiPrompt> prompts,
               const OpenAiReplyOptions& options)
      : formatting_(formatting), model_(model), prompts_(std::move(prompts)), options_(options) {
    for (const OpenAiPrompt& prompt : prompts_) {
      prompt_tokens_ += prompt.tokens.size();
      choices_.insert(choices_.end(), options.samples,
                      {.prompt = &prompt,
                       .logprobs = LogprobsWriter(model.tokenizer, options.tokens_as_ids, options.top_logprobs)});
    }
  }

  void identify(std::string_view request_id) override {
    id_ = std::string(formatting_.id_prefix) + (request_id.empty() ? hex(options_.id) : to_valid_utf8(request_id));
  }

  [[nodiscard]] bool repeats_prompt() const override { return options_.token_ids || prompts_.front().echo; }

  std::string whole(std::span<const std::vector<Piece>> choices) override {
    std::string out;
    JsonWriter json(out);
    begin_object(json, formatting_.whole_object);
    for (int index = 0; index < std::ssize(choices); ++index) {
      write_choice(json, index, choices[index], false);
    }
    end_choices(json, choices.front().front());
    write_total_usage(json);
    // Where SGLang's clients look for it.
    json.key("metadata").begin_object().key("weight_version").string(choices_.front().versions.last()).end_object();
    json.end_object();
    return out;
  }

  void append_events(int index, const Piece& piece, std::string& events) override {
    // OpenAI's own client needs a chat's choices to appear in order.
    for (; formatting_.chat && introduced_ <= index; ++introduced_) {
      if (introduced_ < index) {
        append_event(introduced_, {}, events);
      }
    }
    append_event(index, piece, events);
  }

  void append_last_events(std::string& events) override {
    if (options_.usage_chunk) {
      JsonWriter json(events.append("data: "));
      begin_object(json, formatting_.chunk_object);
      json.end_array();
      write_total_usage(json);
      json.end_object();
      events += "\n\n";
    }
  }

 private:
  struct Choice {
    const OpenAiPrompt* prompt;
    LogprobsWriter logprobs;
    WeightVersions versions;
    std::size_t tokens = 0;
    std::size_t reasoning_tokens = 0;
    std::size_t cached_tokens = 0;
    bool begun = false;
    bool called = false;
  };

  void append_event(int index, const Piece& piece, std::string& events) {
    JsonWriter json(events.append("data: "));
    begin_object(json, formatting_.chunk_object);
    write_choice(json, index, {&piece, 1}, true);
    end_choices(json, piece);
    if (options_.usage_in_every_chunk) {
      const Choice& choice = choices_[index];
      write_usage(json, choice.prompt->tokens.size(), choice.cached_tokens, choice.tokens, choice.reasoning_tokens);
    }
    json.end_object();
    events += "\n\n";
  }

  void begin_object(JsonWriter& json, std::string_view kind) {
    if (identity_.empty()) {
      JsonWriter identity(identity_);
      identity.key("id").string(id_).key("object").string(kind);
      identity.key("created").number(std::time(nullptr)).key("model").string(model_.name);
    }
    json.begin_object().raw(identity_).key("choices").begin_array();
  }

  // vLLM puts the prompt's ids and logprobs in a completion's choice, but beside a chat's choices.
  void end_choices(JsonWriter& json, const Piece& first) {
    json.end_array();
    if (!std::exchange(begun_, true) && formatting_.chat) {
      write_prompt_ids(json, prompts_.front());
    }
    if (formatting_.chat && options_.prompt_logprobs && !scored_prompt_ && first.output.token) {
      scored_prompt_ = true;
      write_prompt_logprobs(json, first);
    }
  }

  void write_choice(JsonWriter& json, int index, std::span<const Piece> pieces, bool chunk) {
    Choice& choice = choices_[index];
    const bool first = !std::exchange(choice.begun, true);
    const bool echoes = first && choice.prompt->echo;
    std::string text = echoes ? *choice.prompt->echo : "";
    bool new_version = false;
    for (const Piece& piece : pieces) {
      text += piece.text;
      new_version = choice.versions.add(piece.output) || new_version;
      choice.cached_tokens += piece.output.cached_tokens;
      choice.tokens += piece.output.token ? 1 : 0;
      completion_tokens_ += piece.output.token ? 1 : 0;
      choice.reasoning_tokens += piece.reasoning_tokens;
      reasoning_tokens_ += piece.reasoning_tokens;
    }

    json.begin_object().key("index").number(index);
    if (formatting_.chat) {
      json.key(chunk ? "delta" : "message").begin_object();
      if (first) {
        json.key("role").string("assistant");
      }
      write_message(json, index, text, pieces, chunk);
      json.end_object();
    } else {
      json.key("text").string(text);
      if (first) {
        write_prompt_ids(json, *choice.prompt);
      }
      if (first && options_.prompt_logprobs) {
        write_prompt_logprobs(json, pieces.front());
      }
    }

    json.key("logprobs");
    if (!options_.logprobs) {
      json.null();
    } else if (formatting_.chat) {
      choice.logprobs.write_for_chat(json, pieces);
    } else {
      const std::span prompt(choice.prompt->tokens);
      choice.logprobs.write_for_completion(json, prompt.first(echoes ? prompt.size() : 0), text, pieces);
    }

    json.key("finish_reason");
    const std::optional<Finish> finish = pieces.back().output.finish;
    if (!finish) {
      json.null();
    } else {
      const bool awaits_results = choice.called && !pieces.back().in_call && !options_.named_tool;
      json.string(finish == Finish::kStop && awaits_results ? "tool_calls" : reason_for(*finish));
    }
    if (new_version || finish) {
      json.key("weight_version").string(choice.versions.last());
    }
    if (finish && choice.versions.several()) {
      choice.versions.write_spans(json.key("weight_versions"));
    }
    if (options_.token_ids) {
      write_for_each_token(json.key("token_ids"), pieces, [&](const Output& out) { json.number(out.token->token); });
    }
    if (options_.layouts) {
      write_for_each_token(json.key("layouts"), pieces,
                           [&](const Output& out) { json.string(name(out.layout, out.rolling)); });
    }
    json.end_object();
  }

  void write_message(JsonWriter& json, int index, std::string_view text, std::span<const Piece> pieces, bool chunk) {
    std::string reasoning;
    std::vector<ToolCallPart> calls;
    for (const Piece& piece : pieces) {
      reasoning += piece.reasoning;
      for (const ToolCallPart& part : piece.calls) {
        append_part(calls, part);
      }
    }
    const bool shows_reasoning = !reasoning.empty() && !options_.hide_reasoning;
    if (!text.empty() || (!shows_reasoning && calls.empty())) {
      json.key("content").string(text);
    } else if (!chunk) {
      json.key("content").null();
    }
    if (shows_reasoning) {
      json.key("reasoning_content").string(reasoning);
    }
    if (!calls.empty()) {
      choices_[index].called = true;
      json.key("tool_calls").begin_array();
      for (const ToolCallPart& part : calls) {
        write_call(json, index, part, chunk);
      }
      json.end_array();
    }
  }

  void write_call(JsonWriter& json, int choice, const ToolCallPart& part, bool chunk) const {
    json.begin_object();
    if (chunk) {
      json.key("index").number(part.index);
    }
    if (part.name.empty()) {
      json.key("function").begin_object();
    } else {
      json.key("id").string(part.id.empty() ? "call_" + hex(mix_seed(mix_seed(options_.id, choice), part.index))
                                            : part.id);
      json.key("type").string("function").key("function").begin_object().key("name").string(part.name);
    }
    json.key("arguments").string(part.arguments).end_object().end_object();
  }

  static void write_for_each_token(JsonWriter& json, std::span<const Piece> pieces, const auto& write) {
    json.begin_array();
    for (const Piece& piece : pieces) {
      if (piece.output.token) {
        write(piece.output);
      }
    }
    json.end_array();
  }

  void write_prompt_ids(JsonWriter& json, const OpenAiPrompt& prompt) const {
    if (options_.token_ids) {
      json.key("prompt_token_ids").numbers(prompt.tokens);
    }
  }

  void write_prompt_logprobs(JsonWriter& json, const Piece& first) const {
    choices_.front().logprobs.write_for_prompt(json.key("prompt_logprobs"), first.output, *options_.prompt_logprobs);
  }

  // A prompt counts once, so its tokens count as cached only if none of its samples had to prefill them.
  void write_total_usage(JsonWriter& json) const {
    std::size_t cached_tokens = 0;
    for (auto first = choices_.begin(); first != choices_.end(); first += options_.samples) {
      cached_tokens +=
          std::ranges::min_element(first, first + options_.samples, {}, &Choice::cached_tokens)->cached_tokens;
    }
    write_usage(json, prompt_tokens_, cached_tokens, completion_tokens_, reasoning_tokens_);
  }

  void write_usage(JsonWriter& json, std::size_t prompt_tokens, std::size_t cached_tokens,
                   std::size_t completion_tokens, std::size_t reasoning_tokens) const {
    json.key("usage").begin_object().key("prompt_tokens").number(prompt_tokens);
    json.key("completion_tokens").number(completion_tokens);
    json.key("total_tokens").number(prompt_tokens + completion_tokens);
    json.key("prompt_tokens_details").begin_object().key("cached_tokens").number(cached_tokens).end_object();
    if (formatting_.chat) {
      json.key("completion_tokens_details").begin_object();
      json.key("reasoning_tokens").number(reasoning_tokens).end_object();
    }
    json.end_object();
  }

  const Formatting& formatting_;
  int introduced_ = 0;  // the choices before this one have had a chunk
  const ServedModel& model_;
  const std::vector<OpenAiPrompt> prompts_;
  const OpenAiReplyOptions options_;
  std::vector<Choice> choices_;
  std::string id_;
  std::string identity_;           // the members that every chunk begins with
  std::size_t prompt_tokens_ = 0;  // each prompt counts once, however many samples it has
  std::size_t completion_tokens_ = 0;
  std::size_t reasoning_tokens_ = 0;
  bool begun_ = false;
  bool scored_prompt_ = false;
};

}  // namespace

std::unique_ptr<ReplyFormat> make_completion_format(const ServedModel& model, std::vector<OpenAiPrompt> prompts,
                                                    const OpenAiReplyOptions& options) {
  return std::make_unique<OpenAiFormat>(kCompletion, model, std::move(prompts), options);
}

std::unique_ptr<ReplyFormat> make_chat_format(const ServedModel& model, std::vector<OpenAiPrompt> prompts,
                                              const OpenAiReplyOptions& options) {
  return std::make_unique<OpenAiFormat>(kChat, model, std::move(prompts), options);
}

std::string model_json(std::string_view name, int max_model_len) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("id").string(name).key("object").string("model").key("created").number(std::time(nullptr));
  json.key("owned_by").string("moebius").key("max_model_len").number(max_model_len).end_object();
  return out;
}

std::string model_list_json(const ServedModel& model, int max_model_len) {
  std::string out;
  JsonWriter json(out);
  json.begin_object().key("object").string("list").key("data").begin_array();
  json.raw(model_json(model.name, max_model_len));
  for (const std::string& name : model.other_names) {
    json.raw(model_json(name, max_model_len));
  }
  json.end_array().end_object();
  return out;
}

}  // namespace moebius
