// `moebius generate`: replies to one prompt, or to a file of requests, without a server.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "launch/launch.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace moebius {

struct GenerateOptions {
  LaunchOptions launch;
  std::optional<std::string> served_model_name;
  std::optional<std::string> prompt;  // with neither this nor `input`, it is standard input
  std::optional<std::filesystem::path> input;
  std::optional<std::filesystem::path> output;  // or else standard output
  bool chat = true;                             // whether one prompt goes through the model's template, if it has one
  std::map<std::string, std::string> fields;    // the API's, as JSON, for the requests that lack them
};

// The flags that `serve` does not have: what to run, and how to sample.
void add_request_flags(CLI::App& command, GenerateOptions& options);

// Throws an Error if any request failed.
void run_generate(const GenerateOptions& options);

}  // namespace moebius
