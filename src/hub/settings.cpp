#include "hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <format>
#include <fstream>
#include <sstream>

#include "base/error.h"

namespace moebius {
namespace {

constexpr std::uint32_t kDefaultTimeoutSeconds = 10;

std::string variable(const char* name, const std::string& otherwise = {}) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : value;
}

bool flag_variable(const char* name, const std::string& otherwise = {}) {
  std::string value = variable(name, otherwise);
  std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::string first_word(std::istream&& text) {
  std::string word;
  text >> word;
  return word;
}

// An empty `user` is this one.
std::string home_of(const std::string& user) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> storage{};
  if (!user.empty()) {
    getpwnam_r(user.c_str(), &entry, storage.data(), storage.size(), &found);
  } else if (std::string home = variable("HOME"); !home.empty()) {
    return home;
  } else {
    getpwuid_r(getuid(), &entry, storage.data(), storage.size(), &found);
  }
  return found == nullptr ? "~" + user : found->pw_dir;
}

std::string find_token(const std::filesystem::path& home) {
  const std::string given = first_word(std::istringstream(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"))));
  return given.empty() ? first_word(std::ifstream(expand_path(variable("HF_TOKEN_PATH", home / "token")))) : given;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const auto home = expand_path(variable("HF_HOME", variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface"));
  HubSettings settings;
  settings.cache = expand_path(variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", home / "hub")));
  settings.endpoint = variable("HF_ENDPOINT", settings.endpoint);
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  settings.token = flag_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN") ? "" : find_token(home);
  settings.origin = variable("HF_HUB_USER_AGENT_ORIGIN");
  settings.offline = flag_variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE"));
  settings.symlinks = !flag_variable("HF_HUB_DISABLE_SYMLINKS");
  settings.shows_progress = !flag_variable("HF_HUB_DISABLE_PROGRESS_BARS");
  return settings;
}

std::uint32_t hub_timeout_seconds(const char* name) {
  const std::string text = first_word(std::istringstream(variable(name, "0")));
  std::uint64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || *end != '\0') {
    throw Error(std::format("{} must be a whole number of seconds, not '{}'", name, text));
  }
  return seconds == 0 ? kDefaultTimeoutSeconds
                      : static_cast<std::uint32_t>(std::min<std::uint64_t>(seconds, UINT32_MAX));
}

// Container and service files expand none of these, so huggingface_hub does.
std::filesystem::path expand_path(const std::string& path) {
  std::string text = path;
  if (text.starts_with('~')) {
    const std::size_t end = std::min(text.find('/'), text.size());
    text.replace(0, end, home_of(text.substr(1, end - 1)));
  }
  const auto in_name = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  for (std::size_t start = 0; (start = text.find('$', start)) != std::string::npos;) {
    const std::size_t braces = text[start + 1] == '{' ? 1 : 0;
    const std::size_t first = start + 1 + braces;
    std::size_t end = first;
    while (in_name(text[end])) {
      ++end;
    }
    const char* value = std::getenv(text.substr(first, end - first).c_str());
    if (value == nullptr || (braces == 1 && text[end] != '}')) {
      start = end;
    } else {
      text.replace(start, end + braces - start, value);
      start += std::string_view(value).size();
    }
  }
  return text;
}

}  // namespace moebius
