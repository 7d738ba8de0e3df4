#include "launch/option.h"

#include <algorithm>
#include <array>

namespace moebius {

const Option* find_option(std::string_view flag) {
  const std::span<const Option> options = launch_options();
  const auto option = std::ranges::find(options, flag, &Option::flag);
  return option == options.end() ? nullptr : &*option;
}

std::string_view heading_of(OptionGroup group) {
  constexpr auto kHeadings = std::to_array<std::string_view>(
      {"Model", "Chats", "Hardware", "Capacity", "Layout", "Switching", "Speculation", "Training", "Operation"});
  return kHeadings.at(static_cast<std::size_t>(group));
}

std::string opposite_flag(std::string_view flag) {
  constexpr std::string_view kNo = "--no-";
  return flag.starts_with(kNo) ? std::string("--").append(flag.substr(kNo.size()))
                               : std::string(kNo).append(flag.substr(2));
}

}  // namespace moebius
