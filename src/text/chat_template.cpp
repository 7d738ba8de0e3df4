#include "text/chat_template.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json_file.h"
#include "bridge/bridge.h"
#include "text/own_templates.h"
#include "text/tokenizer_config.h"

namespace moebius {
namespace {

using nlohmann::json;

// Of the templates that a model has by name, transformers uses these two unless it is asked for another.
json keep_usable(const json& named) {
  json sources = json::object();
  for (const char* name : {"default", "tool_use"}) {
    if (named.contains(name)) {
      sources[name] = named.at(name).get<std::string>();
    }
  }
  return sources;
}

json read_template_files(const std::filesystem::path& folder) {
  json named = json::object();
  if (const std::filesystem::path file = folder / "chat_template.jinja"; is_present(file)) {
    named["default"] = read_text_file(file);
  }
  if (const std::filesystem::path others = folder / "additional_chat_templates"; is_present(others)) {
    for (const std::filesystem::path& file : std::filesystem::directory_iterator(others)) {
      if (file.extension() == ".jinja") {
        named[file.stem().string()] = read_text_file(file);
      }
    }
  }
  return named;
}

// Null, a text, or named texts. A model that also reads images may have its template only in its processor's files.
json configured_template(const std::filesystem::path& folder, const TokenizerConfig& config) {
  json found = config.chat_template;
  for (const char* name : {"chat_template.json", "processor_config.json"}) {
    if (found.is_null()) {
      found = read_optional_json(folder / name).value("chat_template", json());
    }
  }
  const std::optional<std::string_view> own = own_template_for(config.model_type);
  return found.is_null() && own ? json(*own) : found;
}

// Templates by name. As in transformers, any file hides all of the configuration's.
json read_sources(const std::filesystem::path& folder, const TokenizerConfig& config) {
  json named = read_template_files(folder);
  const json configured = named.empty() ? configured_template(folder, config) : json();
  if (configured.is_null()) {
    return named;
  }
  if (configured.is_array()) {
    for (const json& entry : configured) {
      named[entry.at("name").get<std::string>()] = entry.at("template");
    }
    return named;
  }
  return configured.is_object() ? configured : json{{"default", configured}};
}

// What transformers gives every template: the special tokens by role, and its arguments' defaults.
json default_variables(const TokenizerConfig& config) {
  json defaults = {{"add_generation_prompt", true}, {"tools", nullptr}, {"documents", nullptr}};
  for (const NamedToken& named : config.named) {
    defaults[named.role] = named.token.content;
  }
  return defaults;
}

}  // namespace

struct ChatTemplate::State {
  std::unique_ptr<bridge::TemplatesHandle, void (*)(bridge::TemplatesHandle*)> handle{nullptr,
                                                                                      bridge::moebius_templates_close};
  std::string sources;
  bool sorts_tools = false;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder,
                                               const std::optional<std::string>& source) {
  const std::string failure =
      "the chat template " + (source ? "given" : "in " + folder.string()) + " is damaged or unsupported";
  try {
    TokenizerConfig config = read_tokenizer_config(folder);
    json sources = source ? json{{"default", *source}} : keep_usable(read_sources(folder, config));
    if (sources.empty()) {
      return std::nullopt;
    }
    if (sources.dump().find("pad_token") != std::string::npos) {  // few do, and the file is large
      config.take_pad_token(read_optional_json(folder / "tokenizer.json"));
    }
    auto state = std::make_shared<State>();
    for (json& text : sources) {
      text = with_prelude(text.get<std::string>());
      state->sources += text.get<std::string>();
    }
    state->sorts_tools =
        config.kind == TokenizerClass::kKimi || state->sources.find("tools_ts_str") != std::string::npos;
    bridge::TemplatesHandle* handle = nullptr;
    bridge::call(failure, bridge::moebius_templates_open, bridge::bytes(sources.dump()),
                 bridge::bytes(default_variables(config).dump()), &handle);
    state->handle.reset(handle);
    return ChatTemplate(std::move(state));
  } catch (const json::exception& error) {
    throw Error(failure + ": " + error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error("cannot list " + error.path1().string() + ": " + error.code().message());
  }
}

bool ChatTemplate::mentions(std::string_view text) const { return state_->sources.find(text) != std::string::npos; }

bool ChatTemplate::sorts_tools() const { return state_->sorts_tools; }

std::string ChatTemplate::render(std::string_view variables_json) const {
  return bridge::call("the chat template rejected the conversation", bridge::moebius_templates_render,
                      state_->handle.get(), bridge::bytes(variables_json));
}

}  // namespace moebius
