// The flags of `moebius generate` that `serve` does not have.
#include <algorithm>
#include <format>

#include "cli/flags.h"
#include "cli/generate/generate.h"
#include "frontend/json/json_writer.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

// --top-p sets the API's `top_p`.
template <typename Number>
void add_field_flag(CLI::App& command, GenerateOptions& options, const std::string& flag, const CLI::Validator& check,
                    const std::string& help = {}) {
  std::string field = flag.substr(2);
  std::ranges::replace(field, '-', '_');
  const auto set = [&options, field](Number value) { options.fields[field] = std::format("{}", value); };
  command.add_option_function<Number>(flag, set, help)->check(check);
}

void add_stop_flag(CLI::App& command, GenerateOptions& options) {
  const auto set = [&options](const std::vector<std::string>& stops) {
    JsonWriter json(options.fields["stop"]);
    json.begin_array();
    for (const std::string& stop : stops) {
      if (stop.empty() || to_valid_utf8(stop) != stop) {
        throw CLI::ValidationError("--stop", "expected some text in UTF-8");
      }
      json.string(stop);
    }
    json.end_array();
  };
  command.add_option_function<std::vector<std::string>>("--stop", set, "Ends a reply; each use adds one")
      ->allow_extra_args(false)
      ->take_all();
}

void add_sampling_field_flags(CLI::App& command, GenerateOptions& options) {
  command.option_defaults()->group("Sampling (defaults for the lines of a file)");
  const CLI::Validator share = within(0, 1, "a number from 0 to 1");
  const CLI::Validator penalty = within(-2, 2, "a number from -2 to 2");
  add_field_flag<int>(command, options, "--max-tokens", at_least(1), "Default: 16, but a chat runs to its end");
  add_field_flag<double>(command, options, "--temperature", within(0, 100, "a number from 0 to 100"), "0 is greedy");
  add_field_flag<double>(command, options, "--top-p", share);
  add_field_flag<int>(command, options, "--top-k", at_least(-1), "0 is off");
  add_field_flag<double>(command, options, "--min-p", share);
  add_field_flag<double>(command, options, "--repetition-penalty", within(1e-3, 1e3, "a number from 0.001 to 1000"));
  add_field_flag<double>(command, options, "--presence-penalty", penalty);
  add_field_flag<double>(command, options, "--frequency-penalty", penalty);
  add_field_flag<std::int64_t>(command, options, "--seed", within(-0x1p63, 0x1p63, "an integer of 64 bits"));
  add_stop_flag(command, options);
  command.add_flag_callback(
      "--ignore-eos", [&options] { options.fields["ignore_eos"] = "true"; }, "Go on past the model's end tokens");
}

}  // namespace

void add_request_flags(CLI::App& command, GenerateOptions& options) {
  command.option_defaults()->group("Requests");
  CLI::Option* input = command.add_option("--input", options.input, "A JSONL file of requests")->type_name("FILE");
  command.add_option("--prompt", options.prompt, "One prompt (default: standard input)")->excludes(input);
  command
      .add_flag_callback(
          "--no-chat", [&options] { options.chat = false; }, "Continue the prompt as it is, without the chat template")
      ->excludes(input);
  command.add_option("--output", options.output, "Default: standard output")->type_name("FILE");
  command.add_option("--served-model-name", options.served_model_name, "What lines call the model (default: MODEL)");
  add_sampling_field_flags(command, options);
}

}  // namespace moebius
