#include "launch/keywords.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "launch/foreign_options.h"
#include "launch/option.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

// These change nothing without a server, and programs written for one pass them all the same.
constexpr std::string_view kServerOnlyFlags =
    "--shutdown-timeout --disable-log-requests --log-stats-interval --disable-log-stats --enable-memory-saver "
    "--enable-weights-cpu-backup";

std::string flag_for(std::string keyword) {
  std::ranges::replace(keyword, '_', '-');
  return "--" + keyword;
}

std::string keyword_for(std::string_view flag) {
  std::string keyword(flag.substr(2));
  std::ranges::replace(keyword, '-', '_');
  return keyword;
}

const std::string& value_text(const Keyword& keyword) {
  const std::string* text = std::get_if<std::string>(&keyword.second);
  if (text == nullptr) {
    throw Error(keyword.first + " needs a value, and not True or False");
  }
  if (text->empty()) {
    throw Error(keyword.first + " is empty: give it a value, or leave it out");
  }
  return *text;
}

// A toggle goes by its opposite too: switching=False is --no-switching.
const Option* option_or_opposite(std::string_view flag) {
  if (const Option* option = find_option(flag)) {
    return option;
  }
  const Option* opposite = find_option(opposite_flag(flag));
  return opposite != nullptr && opposite->value.type == OptionType::kToggle ? opposite : nullptr;
}

// A toggle at its default asks for nothing, so it does not undo another keyword for the same option.
void set_toggle(const Option& option, bool is_opposite, const Keyword& keyword, LaunchOptions& options) {
  const bool* boolean = std::get_if<bool>(&keyword.second);
  const bool given = boolean != nullptr ? *boolean : read_boolean(std::get<std::string>(keyword.second));
  if (const bool on = given != is_opposite; on != option.is_on_by_default()) {
    option.value.set(options, on ? "true" : "false");
  }
}

void set_option(const Option& option, std::string_view flag, const Keyword& keyword, LaunchOptions& options) {
  const bool is_toggle = option.value.type == OptionType::kToggle;
  const std::string text = is_toggle ? "" : value_text(keyword);
  try {
    is_toggle ? set_toggle(option, flag != option.flag, keyword, options) : option.value.set(options, text);
  } catch (const Error& error) {
    const std::string ours = keyword_for(flag);
    const std::string alias = ours == keyword.first ? "" : " (" + ours + " was given as " + keyword.first + ")";
    throw Error(ours + ": " + error.what() + alias);
  }
}

}  // namespace

LaunchOptions read_keywords(std::string model, std::span<const Keyword> keywords) {
  LaunchOptions options{.model = std::move(model)};
  std::string expert_size = "1";
  for (const Keyword& keyword : keywords) {
    const std::string given = flag_for(keyword.first);
    const std::string_view flag = own_flag_for(given);
    if (const Option* option = option_or_opposite(flag)) {
      set_option(*option, flag, keyword, options);
    } else if (is_expert_size(flag)) {
      expert_size = value_text(keyword);
    } else if (!is_needless(flag) && !is_among(flag, kServerOnlyFlags) &&
               !accept_if_fixed(flag, keyword.first, [&] { return value_text(keyword); })) {
      throw Error("this keyword was not expected: " + keyword.first);
    }
  }
  const int ranks = options.backend.ranks;
  check_expert_size(expert_size, ranks == 0 ? std::nullopt : std::optional(std::to_string(ranks)));
  validate(options.engine.policy);
  validate(options.chat);
  return options;
}

std::string with_keywords(const std::string& message) {
  constexpr std::string_view kFlagLetters = "-abcdefghijklmnopqrstuvwxyz";
  std::string text;
  std::size_t copied = 0;
  for (std::size_t at = message.find("--"); at != std::string::npos; at = message.find("--", copied)) {
    const std::size_t end = std::min(message.find_first_not_of(kFlagLetters, at), message.size());
    const std::string flag = message.substr(at, end - at);
    const bool begins_word = at == 0 || message[at - 1] == ' ' || message[at - 1] == '(';
    const bool is_option = begins_word && (find_option(own_flag_for(flag)) != nullptr || is_expert_size(flag));
    text.append(message, copied, at - copied).append(is_option ? keyword_for(flag) : flag);
    copied = end;
  }
  return text.append(message, copied);
}

}  // namespace moebius
