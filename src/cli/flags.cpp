#include "cli/flags.h"

#include "base/error.h"
#include "launch/option_text.h"

namespace moebius {
namespace {

// CLI11 puts the flag's name before the complaint.
CLI::Validator validator_for(const std::function<void(const std::string&)>& read) {
  return {[read](const std::string& text) {
            try {
              read(text);
              return std::string();
            } catch (const Error& error) {
              return std::string(error.what());
            }
          },
          ""};
}

CLI::Validator in_range(const NumberRange& range) {
  return validator_for([range](const std::string& text) { read_number(text, range); });
}

std::string type_name_of(const OptionValue& value) {
  switch (value.type) {
    case OptionType::kInteger:
      return "INT";
    case OptionType::kNumber:
      return "FLOAT";
    case OptionType::kChoice:
      return "TEXT:" + format_choices(value.choices);
    case OptionType::kPath:
      return "PATH";
    case OptionType::kJson:
      return "JSON";
    default:
      return "TEXT";
  }
}

// Its validator sets the option, for each use in turn, so the last one counts.
CLI::Option* add_flag_for(CLI::App& command, const Option& option, LaunchOptions& options) {
  const std::string flag(option.flag);
  const std::string help(option.help);
  const CLI::Validator set =
      validator_for([&option, &options](const std::string& text) { option.value.set(options, text); });
  if (option.value.type == OptionType::kToggle) {
    return command.add_flag(option.is_on_by_default() ? flag + ",!" + opposite_flag(flag) : flag, help)->check(set);
  }
  return command.add_option(flag, help)
      ->type_name(type_name_of(option.value))
      ->default_str(option.value.default_text)
      ->check(set);
}

void check_policy_after_parsing(CLI::App& command, const PolicyOptions& policy) {
  command.parse_complete_callback([&policy] {
    try {
      validate(policy);
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
  });
}

}  // namespace

CLI::Validator within(double lowest, double highest, const std::string& wanted) {
  return in_range({lowest, highest, wanted});
}

CLI::Validator at_least(int lowest) { return in_range(range_from(lowest)); }

void add_choice(CLI::App& command, const std::string& flag, const std::vector<std::string>& words,
                const std::function<void(const std::string&)>& choose, const std::string& help) {
  command.add_option_function(flag, choose, help)->check(CLI::IsMember(words))->default_str(words[0]);
}

void add_json_flag(CLI::App& command, bool& json) { command.add_flag("--json", json, "Print JSON in place of tables"); }

CLI::Option* add_launch_flag(CLI::App& command, std::string_view flag, LaunchOptions& options) {
  const Option* option = find_option(flag);
  check(option != nullptr, "a launch flag is in the table of options");
  return add_flag_for(command, *option, options);
}

void add_launch_flags(CLI::App& command, std::initializer_list<OptionGroup> groups, LaunchOptions& options) {
  for (const OptionGroup group : groups) {
    command.option_defaults()->group(std::string(heading_of(group)));
    if (group == OptionGroup::kModel) {
      command.add_option("MODEL", options.model, "A Hugging Face id or a folder")->required();
    }
    if (group == OptionGroup::kSwitching) {
      check_policy_after_parsing(command, options.engine.policy);
    }
    for (const Option& option : launch_options()) {
      if (option.group == group) {
        add_flag_for(command, option, options);
      }
    }
  }
}

}  // namespace moebius
