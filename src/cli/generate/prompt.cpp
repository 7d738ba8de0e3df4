#include "cli/generate/prompt.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <iostream>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "cli/generate/request_file.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

std::string prompt_from_standard_input() {
  if (isatty(STDIN_FILENO) != 0) {
    std::cerr << "Type a prompt, and then Ctrl-D on a line of its own.\n";
  }
  std::string text(std::istreambuf_iterator<char>(std::cin), {});
  text.erase(0, text.starts_with(kUtf8Signature) ? kUtf8Signature.size() : 0);
  text.resize(text.size() - (text.ends_with("\r\n") ? 2 : text.ends_with('\n') ? 1 : 0));
  return text;
}

std::string streamed_prompt_body(Endpoint endpoint, const std::string& prompt, const Json& fields) {
  std::string body;
  JsonWriter json(body);
  json.begin_object().key("stream").boolean(true);
  for (const auto& [name, value] : members_of(fields)) {
    json.key(name).raw(text_of(*value));
  }
  if (endpoint == Endpoint::kChat) {
    json.key("separate_reasoning").boolean(false).key("messages").begin_array().begin_object();
    json.key("role").string("user").key("content").string(prompt).end_object().end_array();
  } else {
    json.key("prompt").string(prompt);
  }
  json.end_object();
  return body;
}

}  // namespace

std::string take_prompt(const std::optional<std::string>& given) {
  std::string prompt = given ? *given : prompt_from_standard_input();
  if (prompt.empty()) {
    throw Error("the prompt is empty: give one with --prompt or on standard input, or a JSONL file with --input");
  }
  if (prompt.find('\0') != std::string::npos || to_valid_utf8(prompt) != prompt) {
    throw Error("the prompt is not text in UTF-8: save it as that");
  }
  return prompt;
}

void generate_prompt(LocalClient& client, Endpoint endpoint, const std::string& prompt, const std::string& fields,
                     const std::function<void(std::string_view)>& write) {
  bool ended = false;
  bool cut_short = false;
  const auto on_chunk = [&](const std::string& text) {
    const auto json = parse_object(text);
    const RequestFields chunk(*json);
    if (chunk.find("error") != nullptr) {
      throw Error(error_message_in(text));
    }
    for (const RequestFields& choice : chunk.objects("choices", 1)) {
      const bool is_chat = endpoint == Endpoint::kChat;
      write((is_chat ? choice.object("delta").string("content") : choice.string("text")).value_or(""));
      cut_short = choice.string("finish_reason") == "length";
    }
  };
  const auto on_events = [&](const std::string& events, bool last) {
    std::istringstream lines(events);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("data: {")) {
        on_chunk(line.substr(line.find('{')));
      }
    }
    ended = last;
  };
  const auto on_refusal = [](HttpStatus /*status*/, const std::string& json) { throw Error(error_message_in(json)); };

  client.send(endpoint, streamed_prompt_body(endpoint, prompt, *parse_object(fields)),
              {.on_reply = on_refusal, .on_events = on_events});
  while (!ended) {
    client.advance();
  }
  write("\n");
  if (cut_short) {
    spdlog::warn("the reply was cut short by --max-tokens, its default, or --max-model-len");
  }
}

}  // namespace moebius
