// Where the Hugging Face hub and its cache are, and how to use them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace moebius {

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint = "https://huggingface.co";
  std::string token;   // empty if the user has none, or withholds it
  std::string origin;  // for the user agent
  bool offline = false;
  bool symlinks = true;
  bool shows_progress = true;
  std::string revision = "main";  // a branch, a tag or a commit

  // As huggingface_hub reads it.
  static HubSettings from_environment();
};

// The seconds in a variable such as HF_HUB_ETAG_TIMEOUT. Read only when needed, so that a bad value stops nothing else.
std::uint32_t hub_timeout_seconds(const char* name);

// With `~`, `~user`, `$NAME` and `${NAME}` replaced as in Python: what names nothing stays.
std::filesystem::path expand_path(const std::string& path);

}  // namespace moebius
