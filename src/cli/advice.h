// An error reads "cause; remedy, or remedy", and its remedies name the flags of `serve`. Other commands have fewer.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>

namespace moebius {

// Without the remedies that name a flag which is lacking.
std::string drop_advice(const std::string& error, const std::function<bool(const std::string& flag)>& is_lacking);

// For the command that `app` has parsed.
std::string fit_advice(const std::string& error, const CLI::App& app);

// The same, for a command that reports some errors itself.
std::function<std::string(const std::string& error)> advice_fitter(const CLI::App& command);

}  // namespace moebius
