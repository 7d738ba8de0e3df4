#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <format>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "frontend/json/request_body.h"

namespace moebius {
namespace {

// Aliases can make a small file describe a huge value, or an endless one.
constexpr std::size_t kMaxConfigBytes = std::size_t{1} << 20U;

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

std::vector<std::vector<std::string>> entries_in(const YAML::Node& root) {
  if (!root.IsMap() && !root.IsNull()) {
    throw Error("expected lines such as `max-model-len: 4096`");
  }
  ConfigValues values;
  std::vector<std::vector<std::string>> entries;
  for (const auto& entry : root) {
    std::vector<std::string>& words = entries.emplace_back(1, "--" + values.text_of(entry.first));
    if (entry.second.IsSequence()) {
      for (const YAML::Node& item : entry.second) {
        words.push_back(values.text_of(item));
      }
    } else if (entry.second.IsNull()) {  // as a template leaves a key whose variable is not set
      throw Error(entry.first.Scalar() + " has no value");
    } else {
      words.front() += "=" + values.text_of(entry.second);
    }
  }
  return entries;
}

}  // namespace

std::vector<std::vector<std::string>> read_config_file(const std::filesystem::path& file) {
  std::error_code unreadable;
  if (std::filesystem::file_size(file, unreadable) > kMaxConfigBytes || unreadable) {
    throw Error(unreadable ? "it cannot be read: " + unreadable.message() : "it is larger than 1 MiB");
  }
  try {
    return entries_in(YAML::Load(read_text_file(file)));
  } catch (const YAML::Exception& error) {
    throw Error(std::format("line {} is not YAML, or nests too deep: {}", error.mark.line + 1, error.msg));
  }
}

}  // namespace moebius
