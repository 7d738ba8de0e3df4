// `moebius bench prefix`: what the prefix cache saves where prompts are shared, and what it costs where they are not.
#include <algorithm>
#include <array>
#include <format>
#include <vector>

#include "base/error.h"
#include "bench/planning.h"
#include "cli/bench/comparison.h"
#include "cli/bench/systems.h"

namespace moebius {
namespace {

constexpr std::int64_t kMostTokensAtOnce = 1 << 26;
constexpr int kTokensOfUpkeep = 256;  // that take as much memory as the rest of a request

// The median runs with the cache off and on. The two take turns, so that a drift in the machine's speed slows both.
std::array<SharingRun, 2> run_off_and_on(Systems& systems, const std::string& system, const SampledPrompts& load,
                                         int rounds, const std::string& job) {
  std::array<std::vector<SharingRun>, 2> runs;
  for (int round = 1; round <= rounds; ++round) {
    for (const bool cache : {false, true}) {
      systems.launch().engine.prefix_cache = cache;
      const TokenProgress progress =
          show_tokens(std::format("{}, cache {}, round {} of {}", job, cache ? "on" : "off", round, rounds));
      runs[cache ? 1 : 0].push_back(run_samples(*systems.start(system), static_layout(system), load, progress));
    }
  }
  for (std::vector<SharingRun>& some : runs) {
    std::ranges::sort(some, {}, &SharingRun::seconds);
  }
  return {runs[0][rounds / 2], runs[1][rounds / 2]};
}

void report_planning(const ModelSpec& model, const PrefixOptions& options, Report& report) {
  report.begin_table("planning", {{"prompts ", "prompts"},
                                  {"cache", "cache"},
                                  {"host ms a step", "step_seconds", 3, 1e3},
                                  {"a switch to ep", "to_ep_seconds", 2, 1e3},
                                  {"to tp", "to_tp_seconds", 2, 1e3}});
  for (const bool shared : {true, false}) {
    for (const bool cache : {false, true}) {
      const PlanningTimes times =
          time_planning(model, shared ? options.prompts : options.prompts.unshared(), cache, options.rounds);
      report.add_row({{"prompts", shared ? "shared" : "unshared"},
                      {"cache", cache ? "on" : "off"},
                      {"step_seconds", times.step_seconds},
                      {"to_ep_seconds", times.to_ep_seconds},
                      {"to_tp_seconds", times.to_tp_seconds}});
    }
  }
}

}  // namespace

void bench_prefix(const PrefixOptions& options) {
  const std::int64_t tokens =
      std::int64_t{options.prompts.requests()} * (options.prompts.prompt_tokens + kTokensOfUpkeep);
  if (tokens > kMostTokensAtOnce) {
    throw Error(std::format(
        "{} requests of {} tokens are too many to send at once; lower --prompts, --samples or --prompt-tokens",
        options.prompts.requests(), options.prompts.prompt_tokens));
  }
  Report report(options.comparison.json);
  Systems systems(options.comparison.launch, "prefix", report);
  report.set("prompts", options.prompts.prompts);
  report.set("samples", options.prompts.samples);
  report.set("prompt_tokens", options.prompts.prompt_tokens);
  report.set("reply_tokens", options.prompts.reply_tokens);
  report.begin_table("cases", {{"system     ", "system"},
                               {"prompts ", "prompts"},
                               {"cache", "cache"},
                               {"prefilled", "prefilled_tokens"},
                               {"peak pages", "peak_pages"},
                               {"most running", "most_running"},
                               {"pages a request", "pages_per_request", 1},
                               {" seconds", "seconds", 2},
                               {"less prefill", "prefill_saving", 1},
                               {"less KV", "kv_saving", 1},
                               {" time", "time_over_off", 3}});

  for (const std::string& system : options.comparison.systems) {
    for (const bool shared : {true, false}) {
      const std::string prompts = shared ? "shared" : "unshared";
      const auto row_of = [&](const char* cache, const SharingRun& run) {
        return ReportJson{{"system", system},
                          {"prompts", prompts},
                          {"cache", cache},
                          {"prefilled_tokens", run.prefilled_tokens},
                          {"peak_pages", run.peak_pages},
                          {"most_running", run.most_running},
                          {"pages_per_request", run.pages_per_request},
                          {"preemptions", run.preemptions},
                          {"seconds", run.seconds}};
      };
      const auto [off, on] = run_off_and_on(systems, system, shared ? options.prompts : options.prompts.unshared(),
                                            options.rounds, std::format("{}, {}", system, prompts));
      report.add_row(row_of("off", off));
      ReportJson row = row_of("on", on);
      row.update(
          {{"prefill_saving", static_cast<double>(off.prefilled_tokens) / static_cast<double>(on.prefilled_tokens)},
           {"kv_saving", off.pages_per_request / on.pages_per_request},
           {"time_over_off", on.seconds / off.seconds}});
      report.add_row(std::move(row));
    }
  }
  report_planning(systems.model(), options, report);
  report.finish();
}

}  // namespace moebius
