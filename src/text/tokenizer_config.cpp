#include "text/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <format>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"

namespace moebius {
namespace {

using nlohmann::json;

// In the order that transformers adds them to the vocabulary.
constexpr auto kStandardRoles = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// A list of special tokens, or tokens by role; and the list's older name.
constexpr const char* kExtraTokens = "extra_special_tokens";
constexpr const char* kAdditionalTokens = "additional_special_tokens";

constexpr auto kTokenizerClasses = std::to_array<std::pair<std::string_view, TokenizerClass>>({
    {"TokenizersBackend", TokenizerClass::kAsSaved},
    {"PreTrainedTokenizer", TokenizerClass::kAsSaved},
    {"PythonBackend", TokenizerClass::kAsSaved},
    {"BloomTokenizer", TokenizerClass::kAsSaved},
    {"GPT2Tokenizer", TokenizerClass::kGpt2},
    {"GPTNeoXTokenizer", TokenizerClass::kGptNeoX},
    {"Qwen2Tokenizer", TokenizerClass::kQwen2},
    {"Qwen3_5Tokenizer", TokenizerClass::kQwen35},
    {"TikTokenTokenizer", TokenizerClass::kKimi},
    {"LlamaTokenizer", TokenizerClass::kLlama},
    {"CodeLlamaTokenizer", TokenizerClass::kLlama},
});

// Of these, transformers distrusts the class that the files name, unless it is the model's own code.
constexpr auto kDistrustedFamilies =
    std::to_array<std::string_view>({"qwen2", "granitemoe", "mixtral", "glm4_moe", "glm4_moe_lite", "minimax_m2",
                                     "mimo_v2_flash", "deepseek_v2", "deepseek_v3", "deepseek_v32"});

// One of the files, which may be absent.
class SettingsFile {
 public:
  explicit SettingsFile(std::filesystem::path path) : path_(std::move(path)), values_(read_optional_json(path_)) {}

  [[nodiscard]] const json& values() const { return values_; }
  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  // Returns what `convert` makes of the key's value, which is null if it is absent.
  auto read(const std::string& key, const auto& convert) const {
    try {
      return convert(values_.value(key, json()));
    } catch (const json::exception& error) {
      reject(key, std::string("has the wrong form: ") + error.what());
    }
  }

  [[nodiscard]] std::optional<bool> flag(const std::string& key) const {
    return read(key,
                [](const json& value) { return value.is_null() ? std::nullopt : std::optional(value.get<bool>()); });
  }

  [[nodiscard]] std::string text(const std::string& key) const {
    return read(key, [](const json& value) { return value.is_null() ? std::string() : value.get<std::string>(); });
  }

  [[noreturn]] void reject(std::string_view key, std::string_view complaint) const {
    throw Error(std::format("{}: {} {}", path_.string(), key, complaint));
  }

 private:
  std::filesystem::path path_;
  json values_;
};

TokenizerClass choose_class(const SettingsFile& settings, const SettingsFile& model) {
  const std::string family = model.text("model_type");
  const SettingsFile& naming = settings.text("tokenizer_class").empty() ? model : settings;
  const std::string name = naming.text("tokenizer_class");
  const bool has_own_code =
      settings.read("auto_map", [](const json& map) { return map.is_array() || map.contains("AutoTokenizer"); });
  const bool distrusts = !has_own_code && std::ranges::count(kDistrustedFamilies, family) > 0;
  // Qwen3.5's files name Qwen2's class, which cuts words at their combining marks, as its training did not.
  if (family.starts_with("qwen3_5") && (name.empty() || name.starts_with("Qwen2Tokenizer"))) {
    return TokenizerClass::kQwen35;
  }
  if (name.empty() || distrusts) {
    return family.starts_with("qwen") ? TokenizerClass::kQwen2
           : family == "olmoe"        ? TokenizerClass::kGptNeoX
                                      : TokenizerClass::kAsSaved;
  }
  for (const auto& [known, kind] : kTokenizerClasses) {
    if (name == known || name == std::string(known) + "Fast") {
      return kind;
    }
  }
  naming.reject("tokenizer_class",
                std::format("is {}, which is not supported; if tokenizer.json describes the whole tokenizer, change it "
                            "to \"PreTrainedTokenizerFast\"",
                            json(name).dump()));
}

std::map<std::string, std::string> assumed_tokens(TokenizerClass kind) {
  const std::string end = "<|endoftext|>";
  switch (kind) {
    case TokenizerClass::kGpt2:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::kGptNeoX:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}, {"pad_token", "<|padding|>"}};
    case TokenizerClass::kQwen2:
    case TokenizerClass::kQwen35:
      return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    case TokenizerClass::kLlama:
      return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    case TokenizerClass::kKimi:
      return {{"bos_token", "[BOS]"}, {"eos_token", "[EOS]"}};
    case TokenizerClass::kAsSaved:
      break;
  }
  return {};
}

bool is_standard_role(std::string_view role) { return std::ranges::find(kStandardRoles, role) != kStandardRoles.end(); }

// Keys such as add_bos_token end like roles, and are none.
void read_named_tokens(const SettingsFile& file, std::map<std::string, NamedToken>& named) {
  for (const auto& member : file.values().items()) {
    const std::string& role = member.key();
    const json& value = member.value();
    if (is_standard_role(role) && value.is_null()) {
      named.erase(role);
    } else if (is_standard_role(role) ||
               (role.ends_with("_token") && (value.is_string() || value.contains("content")))) {
      named[role] = {role, file.read(role, read_added_token)};
    }
  }
  file.read(kExtraTokens, [&](const json& extra) {
    const json by_role = extra.is_object() ? extra : json::object();
    for (const auto& [role, token] : by_role.items()) {
      named[role] = {role, read_added_token(token)};
    }
  });
}

void append_tokens(const SettingsFile& file, const std::string& key, std::vector<AddedToken>& tokens) {
  file.read(key, [&](const json& list) {
    for (const json& token : list.is_object() ? json() : list) {
      tokens.push_back(read_added_token(token));
    }
  });
}

// A later file wins.
std::vector<NamedToken> read_roles(TokenizerClass kind, const std::vector<const SettingsFile*>& files) {
  std::map<std::string, NamedToken> named;
  for (const auto& [role, content] : assumed_tokens(kind)) {
    named[role] = {role, {content}, true};
  }
  for (const SettingsFile* file : files) {
    read_named_tokens(*file, named);
  }
  std::vector<NamedToken> in_order;
  for (const std::string_view role : kStandardRoles) {
    if (auto node = named.extract(std::string(role))) {
      in_order.push_back(std::move(node.mapped()));
    }
  }
  for (auto& [role, token] : named) {
    in_order.push_back(std::move(token));
  }
  return in_order;
}

void read_older_lists(const SettingsFile& special_tokens_map, const SettingsFile& added_tokens, bool has_list,
                      TokenizerConfig& config) {
  append_tokens(special_tokens_map, kExtraTokens, config.extra);
  for (const auto& member : added_tokens.values().items()) {
    const std::string& content = member.key();
    const bool special = std::ranges::find(config.extra, content, &AddedToken::content) != config.extra.end();
    config.added[added_tokens.read(content, [](const json& id) { return id.get<std::int64_t>(); })] = {content,
                                                                                                       special};
  }
  // transformers notices this list last, and only if there is no other.
  if (!has_list && !special_tokens_map.has(kExtraTokens)) {
    append_tokens(special_tokens_map, kAdditionalTokens, config.extra);
  }
}

void read_added_tokens_decoder(const SettingsFile& settings, TokenizerConfig& config) {
  settings.read("added_tokens_decoder", [&](const json& by_id) {
    for (const auto& [id, token] : by_id.items()) {
      config.added[json::parse(id).get<std::int64_t>()] = read_added_token(token);
    }
  });
}

}  // namespace

const NamedToken* TokenizerConfig::find(const std::string& role) const {
  const auto found = std::ranges::find(named, role, &NamedToken::role);
  return found == named.end() ? nullptr : &*found;
}

void TokenizerConfig::take_pad_token(const json& tokenizer) {
  if (const json padding = tokenizer.value("padding", json()); leaves_pad_open && padding.is_object()) {
    const auto place = std::ranges::find_if_not(named, is_standard_role, &NamedToken::role);
    named.insert(place, {"pad_token", read_added_token(padding.at("pad_token"))});
  }
}

AddedToken read_added_token(const json& token) {
  if (!token.is_object()) {
    return {token.get<std::string>()};
  }
  return {
      .content = token.at("content").get<std::string>(),
      .special = token.value("special", false),
      .single_word = token.value("single_word", false),
      .lstrip = token.value("lstrip", false),
      .rstrip = token.value("rstrip", false),
      .normalized = token.contains("normalized") ? std::optional(token.at("normalized").get<bool>()) : std::nullopt};
}

// add_bos_token and add_eos_token are not here, because transformers ignores them beside a tokenizer.json.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder) {
  const SettingsFile settings(folder / "tokenizer_config.json");
  const SettingsFile model(folder / "config.json");
  const SettingsFile special_tokens_map(folder / "special_tokens_map.json");
  const SettingsFile added_tokens(folder / "added_tokens.json");

  if (!settings.values().value("fast_tokenizer_files", json()).empty()) {
    settings.reject("fast_tokenizer_files", "is not supported; save the tokenizer again, as one tokenizer.json");
  }
  const bool cleans_up = settings.flag("clean_up_tokenization_spaces") == true;
  if (const std::string key = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
      cleans_up && settings.flag(key) == true) {
    settings.reject(key, "is not supported; set it to false");
  }

  TokenizerConfig config;
  config.model_type = model.text("model_type");
  config.kind = choose_class(settings, model);
  config.add_prefix_space = settings.flag("add_prefix_space");
  config.legacy = settings.flag("legacy") == true;
  config.split_special_tokens = settings.flag("split_special_tokens") == true;
  config.cleans_up_spaces = cleans_up;
  // Fine-tunes of every family have this key, and transformers heeds it only where it cannot rule out Mistral.
  config.wants_mistral_regex = settings.flag("fix_mistral_regex") == true && !model.has("transformers_version");
  config.chat_template = settings.values().value("chat_template", json());

  // A list of the added tokens marks the newer format, in which the two older files count for nothing.
  config.lists_all_added = settings.has("added_tokens_decoder");
  const char* list = settings.has(kExtraTokens) ? kExtraTokens : kAdditionalTokens;
  append_tokens(settings, list, config.extra);
  std::vector<const SettingsFile*> files{&settings};
  if (config.lists_all_added) {
    read_added_tokens_decoder(settings, config);
  } else {
    const bool has_list = settings.has(list) && !settings.values().at(list).is_object();
    read_older_lists(special_tokens_map, added_tokens, has_list, config);
    files.push_back(&special_tokens_map);
  }
  config.named = read_roles(config.kind, files);
  config.leaves_pad_open = (config.kind == TokenizerClass::kAsSaved || config.kind == TokenizerClass::kLlama) &&
                           std::ranges::none_of(files, [](const SettingsFile* file) { return file->has("pad_token"); });
  return config;
}

}  // namespace moebius
