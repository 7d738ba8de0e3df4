// What a launch option is. The command line makes a flag of each, and Python a keyword.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "launch/launch.h"

namespace moebius {

// Each is a heading in the help, and a command takes those that apply to it.
enum class OptionGroup : std::uint8_t {
  kModel,
  kChats,
  kHardware,
  kCapacity,
  kLayout,
  kSwitching,
  kSpeculation,
  kTraining,
  kOperation,
};

enum class OptionType : std::uint8_t { kToggle, kInteger, kNumber, kChoice, kText, kPath, kJson };

// How an option's value is read, and where it goes.
struct OptionValue {
  OptionType type;
  std::vector<std::string> choices;
  std::string default_text;  // empty if the default is no fixed value
  // Throws an Error, which does not name the option, if the text is not among its values.
  std::function<void(LaunchOptions&, const std::string& text)> set;
};

struct Option {
  std::string_view flag;
  OptionGroup group;
  std::string_view help;
  OptionValue value;

  // Such a toggle is turned off by its flag with "no-" in front.
  [[nodiscard]] bool is_on_by_default() const {
    return value.type == OptionType::kToggle && value.default_text == "true";
  }
};

std::span<const Option> launch_options();
// Null if there is none.
const Option* find_option(std::string_view flag);
std::string_view heading_of(OptionGroup group);

// "--x" for "--no-x", and "--no-x" for "--x".
std::string opposite_flag(std::string_view flag);

}  // namespace moebius
