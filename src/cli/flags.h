// The flags that several commands share.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "launch/option.h"

namespace moebius {

// Unlike CLI::Range, these refuse NaN, and their message does not spell out the largest double.
CLI::Validator within(double lowest, double highest, const std::string& wanted);
CLI::Validator at_least(int lowest);

// A flag that takes one of a few words, the first of which is its default.
void add_choice(CLI::App& command, const std::string& flag, const std::vector<std::string>& words,
                const std::function<void(const std::string&)>& choose, const std::string& help);

void add_json_flag(CLI::App& command, bool& json);

// One of the launch options, under the command's present heading.
CLI::Option* add_launch_flag(CLI::App& command, std::string_view flag, LaunchOptions& options);
// All those of each group, under its heading. The model's group brings the argument MODEL too.
void add_launch_flags(CLI::App& command, std::initializer_list<OptionGroup> groups, LaunchOptions& options);

// What a subcommand does once the whole command line has been accepted.
using Action = std::function<void()>;

// Adds a subcommand that owns its options, and sets `action` to run with them if it is the one given.
template <typename Options, typename Result>
void add_command(CLI::App& parent, const std::string& name, const std::string& help, Action& action,
                 void (*add_flags)(CLI::App&, Options&), Result (*run)(const Options&)) {
  const auto options = std::make_shared<Options>();
  CLI::App& command = *parent.add_subcommand(name, help);
  add_flags(command, *options);
  command.final_callback([&action, options, run] { action = [options, run] { run(*options); }; });
}

void add_bench_commands(CLI::App& app, Action& action);

}  // namespace moebius
