#include "base/files.h"

#include <algorithm>
#include <format>
#include <fstream>
#include <ranges>
#include <system_error>

#include "base/error.h"

namespace moebius {

bool is_present(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::symlink_status(path, error).type() == std::filesystem::file_type::not_found) {
    return false;
  }
  const std::filesystem::file_status target = std::filesystem::status(path, error);
  if (target.type() == std::filesystem::file_type::not_found) {
    throw Error(std::format("{} is a link to {}, which does not exist; restore that file, or download the model again",
                            path.string(), std::filesystem::read_symlink(path, error).string()));
  }
  if (error) {
    throw Error(std::format("cannot reach {}: {}", path.string(), error.message()));
  }
  return true;
}

std::string read_text_file(const std::filesystem::path& path) {
  if (!is_present(path)) {
    throw Error(std::format("{} is missing; give the folder of a model in Hugging Face's format", path.string()));
  }
  std::error_code error;
  std::string text;
  const auto size = std::filesystem::file_size(path, error);
  if (error) {
    throw Error(std::format("cannot read {}: {}", path.string(), error.message()));
  }
  text.resize(size);
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    throw Error(std::format("cannot read {}; check its permissions and its disk", path.string()));
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  return text;
}

bool leads_down(std::string_view name) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  const auto strays = [](auto letters) {
    const std::string_view part(letters.begin(), letters.end());
    return part.empty() || part == "." || part == "..";
  };
  return !name.empty() && std::ranges::none_of(name, is_control) &&
         std::ranges::none_of(std::views::split(name, '/'), strays);
}

}  // namespace moebius
