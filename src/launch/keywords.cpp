#include "launch/keywords.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "launch/foreign_options.h"
#include "launch/logging.h"
#include "launch/option.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

// These change nothing without a server, and programs written for one pass them all the same.
constexpr std::string_view kServerOnlyFlags =
    "--shutdown-timeout --disable-log-requests --log-stats-interval --disable-log-stats --enable-memory-saver "
    "--enable-weights-cpu-backup --dist-init-addr --dist-timeout";

std::string flag_for(std::string keyword) {
  std::ranges::replace(keyword, '_', '-');
  return "--" + keyword;
}

std::string keyword_for(std::string_view flag) {
  std::string keyword(flag.substr(2));
  std::ranges::replace(keyword, '-', '_');
  return keyword;
}

std::string value_text(const Keyword& keyword, bool is_toggle) {
  const std::string* text = std::get_if<std::string>(&keyword.second);
  if (text == nullptr && is_toggle) {
    return std::get<bool>(keyword.second) ? "true" : "false";
  }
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
void set_toggle(const Option& option, const Setting& setting, LaunchOptions& options) {
  const bool is_opposite = setting.flag != option.flag;
  if (const bool on = read_boolean(setting.value) != is_opposite; on != option.is_on_by_default()) {
    option.value.set(options, on ? "true" : "false");
  }
}

void set_option(const Option& option, const Setting& setting, const std::string& given_as, LaunchOptions& options) {
  try {
    if (option.value.type != OptionType::kToggle) {
      option.value.set(options, setting.value);
    } else {
      set_toggle(option, setting, options);
    }
    validate(options.chat);
  } catch (const Error& error) {
    options.chat = {};  // or each later keyword would be blamed too
    const std::string ours = keyword_for(setting.flag);
    const std::string alias = ours == given_as ? "" : " (" + ours + " was given as " + given_as + ")";
    throw Error(ours + ": " + error.what() + alias);
  }
}

std::string nearest_keyword(const std::string& flag) {
  std::vector<std::string> flags = foreign_flag_names();
  std::erase_if(flags, [](const std::string& name) { return !name.starts_with("--"); });
  for (const Option& option : launch_options()) {
    flags.emplace_back(option.flag);
  }
  return keyword_for(nearest_name(flag, flags));
}

void take_keyword(const Keyword& keyword, ForeignOptions& foreign, LaunchOptions& options) {
  const std::string flag = flag_for(keyword.first);
  if (is_among(own_flag_for(flag), kServerOnlyFlags)) {
    return;
  }
  if (is_among(flag, "--nnodes --node-rank")) {
    foreign.take({flag, value_text(keyword, /*is_toggle=*/false)}, keyword.first);
    return;
  }
  const Option* option = option_or_opposite(own_flag_for(flag));
  const ForeignFlag* theirs = find_foreign_flag(flag);
  if (option == nullptr && theirs == nullptr) {
    throw Error("this keyword was not expected: " + keyword.first + "; the nearest is " + nearest_keyword(flag));
  }
  const bool is_toggle = option != nullptr ? option->value.type == OptionType::kToggle : theirs->arity == Arity::kNone;
  const std::optional<Setting> ours = foreign.take({flag, value_text(keyword, is_toggle)}, keyword.first);
  if (ours && option != nullptr) {
    set_option(*option, *ours, keyword.first, options);
  }
}

}  // namespace

LaunchOptions read_keywords(std::string model, std::span<const Keyword> keywords) {
  LaunchOptions options{.model = std::move(model)};
  ForeignOptions foreign;
  for (const Keyword& keyword : keywords) {
    try {
      take_keyword(keyword, foreign, options);
    } catch (const Error& error) {
      foreign.refuse(error.what());
    }
  }
  for (const Setting& setting : foreign.finish()) {
    if (const Option* option = find_option(setting.flag)) {
      option->value.set(options, setting.value);
    } else if (setting.flag != "--dist-init-addr" && setting.value != (setting.flag == "--nnodes" ? "1" : "0")) {
      foreign.refuse(keyword_for(setting.flag) + " " + setting.value +
                     " is not supported: only the commands span nodes; see docs/nodes.md");
    }
  }
  if (!foreign.refusals().empty()) {
    throw Error(list_refusals(foreign.refusals()));
  }
  validate(options.engine.policy);
  for (const std::string& warning : foreign.warnings()) {
    log_to_standard_error(options.log_level);
    spdlog::warn("{}", warning);
  }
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
    const bool is_option =
        begins_word && (find_option(own_flag_for(flag)) != nullptr || find_foreign_flag(flag) != nullptr);
    text.append(message, copied, at - copied).append(is_option ? keyword_for(flag) : flag);
    copied = end;
  }
  return text.append(message, copied);
}

}  // namespace moebius
