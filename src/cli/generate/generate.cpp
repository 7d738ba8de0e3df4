#include "cli/generate/generate.h"

#include <fstream>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "cli/generate/file.h"
#include "cli/generate/prompt.h"
#include "frontend/json/json_writer.h"
#include "text/stream_decoder.h"

namespace moebius {
namespace {

// Flushes every write, so that an interrupted run keeps what it finished.
class ResultWriter {
 public:
  // Finds a bad path before the model is loaded, and yet spares an earlier run's results if the loading fails.
  explicit ResultWriter(std::optional<std::filesystem::path> path) : path_(std::move(path)) {
    if (path_) {
      file_.open(*path_, std::ios::binary | std::ios::app);
      write("");
    }
  }

  void begin() const {
    if (path_ && std::filesystem::is_regular_file(*path_)) {
      std::filesystem::resize_file(*path_, 0);
    }
  }

  void write(std::string_view text) {
    if (!((path_ ? file_ : std::cout) << text << std::flush)) {
      throw Error("cannot write to " + (path_ ? path_->string() : "standard output") +
                  ": check that its folder exists, that you may write there, and that the disk has room");
    }
  }

 private:
  std::optional<std::filesystem::path> path_;
  std::ofstream file_;
};

// Links and the shell's redirections count too.
void refuse_to_overwrite_input(const GenerateOptions& options) {
  const std::filesystem::path input = options.input.value_or("/dev/stdin");
  std::error_code missing;
  if (!options.prompt && std::filesystem::is_regular_file(input, missing) &&
      std::filesystem::equivalent(input, options.output.value_or("/dev/stdout"), missing)) {
    throw Error("the output is the same file as the input: choose another");
  }
}

std::string default_fields_json(const GenerateOptions& options) {
  std::string text;
  JsonWriter json(text);
  json.begin_object();
  for (const auto& [name, value] : options.fields) {
    json.key(name).raw(value);
  }
  json.end_object();
  return text;
}

LocalClient start_local_client(const GenerateOptions& options) {
  LaunchOptions launch = options.launch;
  if (!options.input) {
    // One request has no load to follow, so it need not wait for a calibration or for larger batches' graphs.
    launch.engine.runtime.deployment.switching = false;
    launch.engine.runtime.deployment.max_num_seqs = 1;
  }
  auto [backend, folder] = prepare_launch(launch);
  const std::string name = to_valid_utf8(options.served_model_name.value_or(launch.model));
  ServedModel model = read_served_model(name, folder, launch.model_options(), launch.chat);
  if (!options.input && !model.tokenizer) {
    throw Error("the model has no tokenizer.json, so it takes only token ids: put them in a file for --input");
  }
  auto engine = std::make_unique<Engine>(std::move(backend), model.spec, std::move(launch.engine));
  return {std::move(engine), std::move(model)};
}

}  // namespace

void run_generate(const GenerateOptions& options) {
  validate(options.launch.chat);
  refuse_to_overwrite_input(options);
  const std::string fields = default_fields_json(options);
  std::optional<RequestFile> file;
  std::string prompt;
  if (options.input) {
    file.emplace(*options.input, fields);
  } else {
    prompt = take_prompt(options.prompt);
  }
  ResultWriter results(options.output);

  LocalClient client = start_local_client(options);
  results.begin();
  const auto write = [&results](std::string_view text) { results.write(text); };
  if (file) {
    generate_file(client, *file, write);
  } else {
    const bool is_chat = options.chat && client.model().chat_template;
    generate_prompt(client, is_chat ? Endpoint::kChat : Endpoint::kCompletions, prompt, fields, write);
  }
}

}  // namespace moebius
