#include "cli/demo/demo.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "cli/demo/traffic.h"
#include "cli/demo/view.h"
#include "cli/serve/serve.h"
#include "hub/hub.h"
#include "launch/progress_display.h"
#include "layout/sharding.h"
#include "server/server.h"

namespace moebius {
namespace {

// No cooldown: the gap between the thresholds is enough here, and on a GPU the whole demo takes under a second.
constexpr PolicyOptions kPolicy{.high = 8, .low = 4, .window_steps = 4, .cooldown_seconds = 0.0};
constexpr DeploymentOptions kDeployment{
    .max_model_len = 512, .max_num_seqs = 16, .max_num_batched_tokens = 128, .kv_cache_tokens = 4096};

constexpr std::string_view kBuiltInName = "built-in, with dummy weights";
constexpr std::string_view kBuiltInConfig = R"({
  "model_type": "qwen3_moe", "num_hidden_layers": 8, "hidden_size": 512, "vocab_size": 1000,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64,
  "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": true,
  "max_position_embeddings": 512, "rope_theta": 1000000.0, "rms_norm_eps": 1e-6
})";

// The model's folder. A model that the user named is never replaced.
std::optional<std::filesystem::path> fetch_model(const DemoOptions& options, const Progress& progress,
                                                 const DemoView& view) {
  try {
    return resolve_model(options.model.value_or(std::string(kDemoModel)), ModelFiles::kWithWeights, progress);
  } catch (const Error& error) {
    if (options.model) {
      throw;
    }
    view.show_notice(fmt::format(
        "Could not download the demo's model: {}\nRunning a small built-in configuration with dummy weights instead.\n"
        "Its replies are token ids that mean nothing; the server and the switches are real.",
        error.what()));
    return std::nullopt;
  }
}

}  // namespace

void run_demo(const DemoOptions& options) {
  spdlog::set_pattern("%v");
  DemoView view(kPolicy);
  view.show_title();
  Server server("127.0.0.1", 0);
  std::unique_ptr<Backend> backend = make_backend(options.launch.device, {.ranks = 2});

  RuntimeOptions runtime{.deployment = kDeployment, .progress = make_progress_display()};
  runtime.checkpoint = fetch_model(options, runtime.progress, view);
  ServedModel model = runtime.checkpoint
                          ? read_served_model(options.model.value_or(std::string(kDemoModel)), *runtime.checkpoint,
                                              {.uses_weights = true})
                          : ServedModel{.name = std::string(kBuiltInName), .spec = parse_model_spec(kBuiltInConfig)};
  runtime.deployment.max_model_len = std::min(kDeployment.max_model_len, std::optional(model.spec.max_positions));
  if (most_tp_ranks(model.spec) == 1) {
    view.show_notice("TP cannot split this model's heads between two ranks, so it runs on one, and never switches.");
    backend.reset();
    backend = make_backend(options.launch.device, {.ranks = 1});
  }
  const std::string hardware = backend->description();
  const PromptForm form = model.chat_template ? PromptForm::kChat
                          : model.tokenizer   ? PromptForm::kText
                                              : PromptForm::kTokenIds;
  auto engine = std::make_unique<Engine>(
      std::move(backend), model.spec,
      EngineOptions{.runtime = std::move(runtime), .policy = kPolicy, .on_switch = server.switch_listener()});

  spdlog::set_level(spdlog::level::warn);  // the view reports the switches
  view.show_plan(model.name, hardware);
  server.open(std::move(engine), std::move(model));
  view.show_replies(
      run_demo_traffic(server.port(), form, [&view](const EngineStatus& status) { view.show_status(status); }));
}

}  // namespace moebius
