#include "cli/config_file.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <format>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "frontend/json/request_body.h"

namespace moebius {
namespace {

// Aliases can make a small file describe a huge value, or an endless one.
constexpr std::size_t kMaxConfigBytes = std::size_t{1} << 20U;
constexpr std::size_t kMaxConfigKeys = 512;

class ConfigValues {
 public:
  std::string text_of(const YAML::Node& node) {
    const Json value = json_of(node, 0);
    return node.IsScalar() ? node.Scalar() : value.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

 private:
  Json json_of(const YAML::Node& node, std::size_t depth) {
    bytes_ += 1 + node.Scalar().size();
    if (bytes_ > kMaxConfigBytes || depth > kMaxJsonDepth) {
      throw Error(std::format("its values may take at most 1 MiB, and nest {} deep", kMaxJsonDepth));
    }
    if (node.IsScalar()) {
      return scalar_of(node);
    }
    Json value = node.IsMap() ? Json::object() : node.IsSequence() ? Json::array() : Json();
    for (const auto& item : node) {
      if (node.IsMap()) {
        bytes_ += item.first.Scalar().size();
        value[item.first.Scalar()] = json_of(item.second, depth + 1);
      } else {
        value.push_back(json_of(item, depth + 1));
      }
    }
    return value;
  }

  static Json scalar_of(const YAML::Node& node) {
    const bool is_quoted = node.Tag() == "!";
    if (bool boolean = false; !is_quoted && node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, boolean)) {
      return boolean;
    }
    Json number = is_quoted ? Json() : Json::parse(node.Scalar(), nullptr, false);
    return number.is_number() ? number : Json(node.Scalar());
  }

  std::size_t bytes_ = 0;
};

// YAML::Load stops after one document in silence, and YAML::LoadAll may never end on a stray comma.
bool has_second_document(const std::string& text) {
  struct Skipper final : YAML::EventHandler {
    void OnDocumentStart(const YAML::Mark& /*at*/) override {}
    void OnDocumentEnd() override {}
    void OnNull(const YAML::Mark& /*at*/, YAML::anchor_t /*anchor*/) override {}
    void OnAlias(const YAML::Mark& /*at*/, YAML::anchor_t /*anchor*/) override {}
    void OnScalar(const YAML::Mark& /*at*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  const std::string& /*value*/) override {}
    void OnSequenceStart(const YAML::Mark& /*at*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                         YAML::EmitterStyle::value /*style*/) override {}
    void OnSequenceEnd() override {}
    void OnMapStart(const YAML::Mark& /*at*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                    YAML::EmitterStyle::value /*style*/) override {}
    void OnMapEnd() override {}
  } skipper;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  return parser.HandleNextDocument(skipper) && static_cast<bool>(parser);
}

std::vector<ConfigEntry> entries_in(const YAML::Node& root) {
  if (!root.IsMap() && !root.IsNull()) {
    throw Error("expected lines such as `max-model-len: 4096`");
  }
  if (root.size() > kMaxConfigKeys) {
    throw Error(std::format("there may be at most {} keys", kMaxConfigKeys));
  }
  ConfigValues values;
  std::vector<ConfigEntry> entries;
  for (const auto& entry : root) {
    const std::string key = values.text_of(entry.first);
    if (key.find_first_of(":= ") != std::string::npos) {  // it holds its value, which may be a secret
      throw Error(std::format("line {} needs a colon and a space after the flag's name", entry.first.Mark().line + 1));
    }
    std::vector<std::string>& words = entries.emplace_back("--" + key).values;
    if (entry.second.IsSequence()) {
      for (const YAML::Node& item : entry.second) {
        words.push_back(values.text_of(item));
      }
    } else if (!entry.second.IsNull()) {
      words.push_back(values.text_of(entry.second));
    }
  }
  return entries;
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::filesystem::path& file) {
  std::error_code unreadable;
  if (std::filesystem::file_size(file, unreadable) > kMaxConfigBytes || unreadable) {
    throw Error(unreadable ? "it cannot be read: " + unreadable.message() : "it is larger than 1 MiB");
  }
  try {
    const std::string text = read_text_file(file);
    if (has_second_document(text)) {
      throw Error("there must be only one YAML document, with nothing after it");
    }
    return entries_in(YAML::Load(text));
  } catch (const YAML::Exception& error) {
    // What follows a colon is from the file, as when a secret begins with a star.
    throw Error(std::format("line {} is not YAML, or nests too deep: {}", error.mark.line + 1,
                            error.msg.substr(0, error.msg.find(':'))));
  }
}

}  // namespace moebius
