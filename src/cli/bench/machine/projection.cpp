// One rank's share of the work is itself a model, which a whole card can run. We time it at two depths, whose
// difference gives a layer, and add published times for the exchanges. That leaves out EP's wait for its busiest rank,
// and the exchanges around the LM head.
#include "cli/bench/machine/projection.h"

#include <algorithm>
#include <array>
#include <format>

#include "bench/exchange_timing.h"
#include "bench/step_timing.h"
#include "cli/bench/machine/papers_model.h"

namespace moebius {
namespace {

constexpr int kProjectedRanks = 8;
constexpr std::array kTimedLayers{2, 10};
constexpr int kTimedSteps = 32;

struct StepParts {
  double layer_seconds = 0.0;
  double other_seconds = 0.0;
};

// In EP a rank's own requests choose among its own experts, which so get as many tokens as all ranks would send them.
// The LM head is split by vocabulary in both layouts.
ReportJson one_ranks_config(ReportJson config, Layout layout, int layers) {
  const auto divide = [&](const char* key, int least) {
    config[key] = std::max(config[key].get<int>() / kProjectedRanks, least);
  };
  divide("vocab_size", 2);
  if (layout == Layout::kTp) {
    for (const char* key : {"num_attention_heads", "num_key_value_heads", "moe_intermediate_size"}) {
      divide(key, 1);
    }
  } else {
    divide("num_experts", config["num_experts_per_tok"]);
  }
  config["num_hidden_layers"] = layers;
  return config;
}

std::vector<StepParts> time_one_rank(const ProjectionOptions& options, const ReportJson& config, Layout layout,
                                     const std::vector<int>& batches, Report& report) {
  std::vector<std::vector<double>> seconds;  // [depth][batch]
  for (const int layers : kTimedLayers) {
    std::unique_ptr<Backend> backend = make_backend(options.launch.device, {.ranks = 1});
    report.set("hardware", backend->description());
    const int longest = options.context_tokens + (2 * options.requests) + (2 * kTimedSteps);
    Engine engine(
        std::move(backend), parse_model_spec(one_ranks_config(config, layout, layers).dump()),
        {.runtime = {.deployment = {.switching = false, .max_model_len = longest, .max_num_seqs = options.requests}}});
    std::vector<double>& times = seconds.emplace_back();
    for (const int batch : batches) {
      const Load load{layout == Layout::kTp ? batch : ceil_div(batch, kProjectedRanks), options.context_tokens};
      times.push_back(time_decode(engine, Layout::kTp, load, kTimedSteps).seconds);
    }
  }
  std::vector<StepParts> parts;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const double layer = (seconds[1][i] - seconds[0][i]) / (kTimedLayers[1] - kTimedLayers[0]);
    parts.push_back({layer, seconds[0][i] - (kTimedLayers[0] * layer)});
  }
  return parts;
}

}  // namespace

std::vector<int> doubling(int first, int last) {
  std::vector<int> sizes;
  for (int size = first; size < last; size *= 2) {
    sizes.push_back(size);
  }
  sizes.push_back(last);
  return sizes;
}

ReportJson bench_projection(const ProjectionOptions& options) {
  const ReportJson config = papers_config(options.launch.hf_overrides);
  const int layers = config["num_hidden_layers"];
  const std::vector<int> batches = doubling(kProjectedRanks, options.requests);
  Report report(options.json);
  report.set("benchmark", "projection");
  report.set("layers", layers);
  report.set("context_tokens", options.context_tokens);
  report.say(std::format("An estimate for {} layers on {} devices like this one, with the H200's NVLink", layers,
                         kProjectedRanks));
  const std::vector<StepParts> tp = time_one_rank(options, config, Layout::kTp, batches, report);
  const std::vector<StepParts> ep = time_one_rank(options, config, Layout::kEp, batches, report);

  report.begin_table("cases", {{"requests", "requests"},
                               {"   TP ms", "tp_seconds", 1, 1e3},
                               {"of it exchanges", "tp_exchange_seconds", 1, 1e3},
                               {"   EP ms", "ep_seconds", 1, 1e3},
                               {"of it exchanges", "ep_exchange_seconds", 1, 1e3}});
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const ExchangeTiming links = published_exchanges(batches[i]);
    const double tp_links = 2 * layers * links.all_reduce_seconds;
    const double ep_links = layers * links.all_to_all_seconds;
    const double other = tp[i].other_seconds;  // only TP's model gave the LM head every request's row
    report.add_row({{"requests", batches[i]},
                    {"tp_seconds", other + (layers * tp[i].layer_seconds) + tp_links},
                    {"tp_exchange_seconds", tp_links},
                    {"ep_seconds", other + (layers * ep[i].layer_seconds) + ep_links},
                    {"ep_exchange_seconds", ep_links}});
  }
  return report.finish();
}

}  // namespace moebius
