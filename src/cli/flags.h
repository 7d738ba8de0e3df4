// The flags that several commands share.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <vector>

#include "launch/launch.h"

namespace moebius {

// Unlike CLI::Range, these refuse NaN, and their message does not spell out the largest double.
CLI::Validator within(double lowest, double highest, const std::string& wanted);
CLI::Validator at_least(int lowest);

// A flag that takes one of a few words, the first of which is its default.
void add_choice(CLI::App& command, const std::string& flag, const std::vector<std::string>& words,
                const std::function<void(const std::string&)>& choose, const std::string& help);

void add_device_flag(CLI::App& command, DeviceChoice& device);
CLI::Option* add_ranks_flag(CLI::App& command, BackendOptions& options, const std::string& help);
void add_transport_flag(CLI::App& command, BackendOptions& options);
void add_utilization_flag(CLI::App& command, BackendOptions& options);
void add_json_flag(CLI::App& command, bool& json);

// Each of these is a group in the help.
void add_model_flags(CLI::App& command, LaunchOptions& options);
void add_hardware_flags(CLI::App& command, LaunchOptions& options);
void add_capacity_flags(CLI::App& command, DeploymentOptions& deployment);
void add_switch_flags(CLI::App& command, EngineOptions& engine);
void add_training_flags(CLI::App& command, EngineOptions& engine);

void add_cache_flag(CLI::App& command, EngineOptions& engine);

// What a subcommand does once the whole command line has been accepted.
using Action = std::function<void()>;

// Adds a subcommand that owns its options, and sets `action` to run with them if it is the one given.
template <typename Options>
void add_command(CLI::App& parent, const std::string& name, const std::string& help, Action& action,
                 void (*add_flags)(CLI::App&, Options&), void (*run)(const Options&)) {
  const auto options = std::make_shared<Options>();
  CLI::App& command = *parent.add_subcommand(name, help);
  add_flags(command, *options);
  command.final_callback([&action, options, run] { action = [options, run] { run(*options); }; });
}

void add_bench_commands(CLI::App& app, Action& action);

}  // namespace moebius
