// Turns a conversation into a prompt with the model's Jinja template, as transformers' apply_chat_template does.
// Every method may be called from any thread.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace moebius {

class ChatTemplate {
 public:
  // Reads chat_template.jinja and additional_chat_templates, or else a configuration's, or else takes the family's own.
  // Base models have none. Throws Error if the template does not compile. A `source` takes the place of the folder's
  // templates.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::optional<std::string>& source = {});

  // Whether `text` occurs in the template's source.
  [[nodiscard]] bool mentions(std::string_view text) const;

  // Whether the tools are to be given with the keys of every object sorted, as Kimi's tokenizer gives them.
  [[nodiscard]] bool sorts_tools() const;

  // `variables_json` is a JSON object: "messages", and whatever else the template should see ("tools",
  // "enable_thinking", ...). The template meets keys in the order written. "add_generation_prompt" is true unless
  // given. Throws Error, with the template's own words, if it rejects the conversation.
  [[nodiscard]] std::string render(std::string_view variables_json) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state);
  std::shared_ptr<const State> state_;
};

}  // namespace moebius
