#include "cli/flags.h"

#include <array>
#include <format>
#include <limits>

#include "base/error.h"

namespace moebius {
namespace {

// As in vLLM, 32k is 32,000 and 32K is 32,768. What it does not recognise, it leaves for the next check.
std::string expand_unit(const std::string& text) {
  constexpr std::string_view kUnits = "kKmM";
  constexpr std::array kFactors{1e3, 0x1p10, 1e6, 0x1p20};
  const std::size_t unit = text.empty() ? std::string_view::npos : kUnits.find(text.back());
  double number = 0.0;
  if (unit == std::string_view::npos || !CLI::detail::lexical_cast(text.substr(0, text.size() - 1), number)) {
    return text;
  }
  return std::format("{:.0f}", number * kFactors.at(unit));
}

}  // namespace

CLI::Validator within(double lowest, double highest, const std::string& wanted) {
  return {[=](const std::string& text) {
            if (text.size() > 1 && text[0] == '0' && text[1] != '.') {  // CLI11 would read it as octal
              return "expected " + wanted + " without a leading zero, not '" + text + "'";
            }
            if (text.find(',') != std::string::npos) {  // CLI11 would read 2,5 as 25
              return "expected " + wanted + " without a comma, not '" + text + "'";
            }
            double value = 0.0;
            const bool good = CLI::detail::lexical_cast(text, value) && value >= lowest && value <= highest;
            return good ? std::string() : "expected " + wanted + ", not '" + text + "'";
          },
          ""};
}

CLI::Validator at_least(int lowest) {
  constexpr int kHighest = std::numeric_limits<int>::max();
  return within(lowest, kHighest, std::format("a number from {} to {}", lowest, kHighest));
}

void add_choice(CLI::App& command, const std::string& flag, const std::vector<std::string>& words,
                const std::function<void(const std::string&)>& choose, const std::string& help) {
  command.add_option_function(flag, choose, help)->check(CLI::IsMember(words))->default_str(words[0]);
}

void add_device_flag(CLI::App& command, DeviceChoice& device) {
  const auto choose = [&device](const std::string& word) {
    device = word == "cuda" ? DeviceChoice::kCuda : word == "cpu" ? DeviceChoice::kCpu : DeviceChoice::kAuto;
  };
  add_choice(command, "--device", {"auto", "cuda", "cpu"}, choose, "auto takes CUDA if a GPU is visible");
}

void add_model_flags(CLI::App& command, LaunchOptions& options) {
  command.option_defaults()->group("Model");
  command.add_option("MODEL", options.model, "A Hugging Face id or a folder")->required();
  add_choice(
      command, "--load-format", {"auto", "safetensors", "dummy"},
      [&options](const std::string& word) { options.dummy_weights = word == "dummy"; },
      "dummy makes random weights from config.json alone");
  command.add_option("--hf-overrides", options.hf_overrides, "Merged over config.json")->type_name("JSON");
  command.add_option("--revision", options.hub.revision, "A branch, tag or commit on the hub")->capture_default_str();
  command.add_option("--download-dir", options.hub.cache, "The hub's cache (default: by HF_HOME)")->type_name("PATH");
}

CLI::Option* add_ranks_flag(CLI::App& command, BackendOptions& options, const std::string& help) {
  return command.add_option("--ranks", options.ranks, help)
      ->check(CLI::IsMember(std::vector<std::string>{"1", "2", "4", "8", "16", "32"}));
}

void add_transport_flag(CLI::App& command, BackendOptions& options) {
  const auto choose = [&options](const std::string& word) {
    options.transport = word == "direct"       ? Transport::kDirect
                        : word == "collective" ? Transport::kCollective
                                               : Transport::kAuto;
  };
  add_choice(command, "--transport", {"auto", "direct", "collective"}, choose,
             "auto is direct if ranks reach each other's memory");
}

void add_utilization_flag(CLI::App& command, BackendOptions& options) {
  command.add_option("--gpu-memory-utilization", options.memory_utilization, "The share of each card to fill")
      ->check(within(std::numeric_limits<double>::min(), 1.0, "a number above 0 and at most 1"))
      ->capture_default_str();
}

void add_json_flag(CLI::App& command, bool& json) { command.add_flag("--json", json, "Print JSON in place of tables"); }

void add_hardware_flags(CLI::App& command, LaunchOptions& options) {
  command.option_defaults()->group("Hardware");
  add_device_flag(command, options.device);
  add_ranks_flag(command, options.backend,
                 "Default: every visible GPU, or two on the CPU; fewer if the model needs it");
  add_transport_flag(command, options.backend);
  add_utilization_flag(command, options.backend);
  command.add_flag_callback(
      "--enforce-eager", [&options] { options.engine.runtime.graphs = false; }, "Use no CUDA graphs");
}

void add_capacity_flags(CLI::App& command, DeploymentOptions& deployment) {
  command.option_defaults()->group("Capacity");
  command
      .add_option("--max-model-len", deployment.max_model_len, "Prompt and reply (default: the model's, if it fits)")
      ->transform(expand_unit)
      ->check(at_least(2));
  command.add_option("--max-num-seqs", deployment.max_num_seqs, "Requests running at once, on all ranks together")
      ->check(at_least(1))
      ->capture_default_str();
  command.add_option("--max-num-batched-tokens", deployment.max_num_batched_tokens, "Tokens in one step")
      ->transform(expand_unit)
      ->check(at_least(1));
  command.add_option("--kv-cache-tokens", deployment.kv_cache_tokens, "The KV cache's total size under EP")
      ->transform(expand_unit)
      ->check(at_least(1));
}

void add_cache_flag(CLI::App& command, EngineOptions& engine) {
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", engine.prefix_cache,
                   "Share the KV of equal prefixes (default: on)");
}

void add_training_flags(CLI::App& command, EngineOptions& engine) {
  command.option_defaults()->group("Training");
  command.add_option("--weight-version", engine.weight_version, "What replies call the first weights")
      ->capture_default_str();
  command.add_flag("--enable-return-routed-experts", engine.runtime.deployment.record_routed_experts,
                   "Let requests ask which experts their tokens took");
}

void add_switch_flags(CLI::App& command, EngineOptions& engine) {
  command.option_defaults()->group("Switching");
  add_choice(
      command, "--switch-mode", {"rolling", "paused"},
      [&engine](const std::string& word) {
        engine.switch_mode = word == "paused" ? SwitchMode::kPaused : SwitchMode::kRolling;
      },
      "rolling moves a few layers between steps; paused, all at once");
  PolicyOptions& policy = engine.policy;
  add_choice(
      command, "--switch-policy", {"adaptive", "interactive", "rollout"},
      [&policy](const std::string& word) { policy.kind = policy_named(word); },
      "adaptive goes by predicted step times; the others, by thresholds. Giving a threshold or the window makes the "
      "default interactive");
  command.add_option("--switch-high", policy.high, "Go to EP above this many requests (default: calibrated)")
      ->check(at_least(1));
  command.add_option("--switch-low", policy.low, "Go to TP when their mean is below this (default: 0.8 of the high)")
      ->check(at_least(0));
  command.add_option("--switch-window", policy.window_steps, "The steps that the mean is taken over (default: 8)")
      ->check(at_least(1));
  command
      .add_option("--switch-cooldown", policy.cooldown_seconds,
                  "Seconds from one switch to the next (default: 5, or 0 if adaptive)")
      ->check(at_least(0));
  command.parse_complete_callback([&policy] {
    try {
      validate(policy);
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
  });
}

}  // namespace moebius
