#include "text/chat_template.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/bridge/template.h"
#include "text/files.h"

namespace moebius {
namespace {

using nlohmann::json;

void replace_all(std::string& text, const std::string& from, const std::string& to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
}

// Fine-tuned models mark the assistant's text for training with a block of transformers' own, which renders its body.
std::string without_generation_blocks(std::string source) {
  for (const char* close : {" %}", " -%}"}) {
    replace_all(source, std::string(" generation") + close, std::string(" if true") + close);
    replace_all(source, std::string(" endgeneration") + close, std::string(" endif") + close);
  }
  return source;
}

// Templates by name. As in transformers, files win over the configuration.
json read_sources(const std::filesystem::path& folder, const json& config) {
  json sources = json::object();
  for (const auto& [name, file] : {std::pair{"default", "chat_template.jinja"},
                                   std::pair{"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (std::filesystem::exists(folder / file)) {
      sources[name] = without_generation_blocks(text_files::read_text(folder / file));
    }
  }
  const json configured = config.value("chat_template", json());
  if (!sources.empty() || configured.is_null()) {
    return sources;
  }
  if (configured.is_string()) {
    sources["default"] = without_generation_blocks(configured);
    return sources;
  }
  for (const json& named : configured) {
    const std::string name = named.at("name");
    if (name == "default" || name == "tool_use") {
      sources[name] = without_generation_blocks(named.at("template"));
    }
  }
  return sources;
}

// What transformers gives every template: the special tokens by role, and its arguments' defaults.
json read_defaults(const std::filesystem::path& folder, const json& config) {
  json defaults = {{"add_generation_prompt", true}, {"tools", nullptr}, {"documents", nullptr}};
  for (const json& file : {text_files::read_json_object(folder / "special_tokens_map.json"), config}) {
    for (const auto& [name, value] : file.items()) {
      const json token = value.is_object() ? value.value("content", json()) : value;
      if (name.ends_with("_token") && token.is_string()) {
        defaults[name] = token;
      }
    }
  }
  return defaults;
}

}  // namespace

struct ChatTemplate::State {
  std::unique_ptr<bridge::TemplatesHandle, void (*)(bridge::TemplatesHandle*)> handle{nullptr,
                                                                                      bridge::moebius_templates_close};
  std::string sources;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder,
                                               const std::optional<std::string>& source) {
  const std::string failure =
      "the chat template " + (source ? "given" : "in " + folder.string()) + " is damaged or unsupported";
  try {
    const json config = text_files::read_json_object(folder / "tokenizer_config.json");
    const json sources = source ? json{{"default", without_generation_blocks(*source)}} : read_sources(folder, config);
    if (sources.empty()) {
      return std::nullopt;
    }
    auto state = std::make_shared<State>();
    bridge::TemplatesHandle* handle = nullptr;
    bridge::call(failure, bridge::moebius_templates_open, bridge::bytes(sources.dump()),
                 bridge::bytes(read_defaults(folder, config).dump()), &handle);
    state->handle.reset(handle);
    for (const json& text : sources) {
      state->sources += text.get<std::string>();
    }
    return ChatTemplate(std::move(state));
  } catch (const json::exception& error) {
    throw Error(failure + ": " + error.what());
  }
}

bool ChatTemplate::mentions(std::string_view text) const { return state_->sources.find(text) != std::string::npos; }

std::string ChatTemplate::render(std::string_view variables_json) const {
  return bridge::call("the chat template rejected the conversation", bridge::moebius_templates_render,
                      state_->handle.get(), bridge::bytes(variables_json));
}

}  // namespace moebius
