#include "cli/bench/machine/machine.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <format>
#include <fstream>
#include <iostream>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/clock.h"
#include "base/deadline.h"
#include "base/error.h"
#include "bench/exchange_timing.h"
#include "bench/workload/sizing.h"
#include "check/checkup.h"
#include "cli/bench/comparison.h"
#include "cli/bench/machine/page.h"
#include "cli/bench/machine/papers_model.h"
#include "cli/bench/machine/projection.h"
#include "cli/bench/switch.h"
#include "cli/check.h"
#include "runtime/startup.h"

namespace moebius {
namespace {

constexpr int kSweepPromptTokens = 128;
constexpr int kSettlingSteps = 96;
constexpr int kSweepSteps = 32;
// A request of the sweep also decodes while the later ones are prefilled.
constexpr int kRoomForARequest = kSweepPromptTokens + kSettlingSteps + kSweepSteps + 128;
constexpr int kPapersTail = 10386;
// A rollout's contexts grow longer than the sweep's, and it has engines to start and prompts to prefill.
constexpr double kRolloutMargin = 1.5;
constexpr double kUsualMaxMinutes = 15.0;

std::int64_t tokens_in_either_layout(const MemoryLimits& limits, const ReportJson& config,
                                     const LaunchOptions& launch) {
  const Capacity capacity =
      fit_to_memory(limits, parse_model_spec(config.dump()), launch.engine.runtime.deployment).capacity;
  return kPageTokens * std::min(capacity.total_pages(Layout::kTp), capacity.total_pages(Layout::kEp));
}

class MachineRun {
 public:
  explicit MachineRun(const MachineOptions& options)
      : options_(options), launch_(options.launch), config_(papers_config(options.launch.hf_overrides)) {
    launch_.engine.runtime.deployment.max_num_seqs = options.requests;
    const std::unique_ptr<Backend> backend = make_backend(launch_.device, launch_.backend);
    if (backend->ranks() == 1) {
      throw Error("on one rank the layouts are the same; pass --ranks 2, 4 or 8, which may share a card");
    }
    cut_to_fit(*backend);
    document_ = {{"benchmark", "machine"},
                 {"build", describe_build()},
                 {"hardware", backend->description()},
                 {"has_card_for_each_rank", backend->has_card_for_each_rank()},
                 {"layers", config_["num_hidden_layers"]},
                 {"overrides", options.launch.hf_overrides}};
  }

  void run() {
    const double max_minutes = options_.max_minutes.value_or(std::max(kUsualMaxMinutes, 1.5 * options_.minutes));
    std::optional<DummyCheckpoint> checkpoint(config_);
    launch_ = checkpoint->launch(launch_);
    save(document_);  // a path that cannot be written is refused before the wait
    const std::chrono::milliseconds limit(std::llround(1e3 * seconds_left_of(max_minutes)));
    try {
      if (ends_within(limit, [this](const std::stop_token&) { run_parts(); })) {
        std::cout << "\nWrote " << options_.output.string() << '\n';
        return;
      }
    } catch (const Error& error) {
      throw Error(stop_early(options_.fit_advice(error.what()), error.what()));
    }
    const std::string cause =
        std::format("{:g} minutes were up; raise --max-minutes, or lower --requests", max_minutes);
    const std::scoped_lock lock(mutex_);
    spdlog::error("{}", stop_early(cause, cause));
    checkpoint.reset();
    std::cout.flush();
    std::_Exit(EXIT_FAILURE);
  }

 private:
  void run_parts() {
    add("check", "Checking the ranks and their links", &MachineRun::check);
    if (!std::as_const(document_)["check"]["passed"].get<bool>()) {
      throw Error("this machine failed the check; do not serve on it as it is");
    }
    add("exchanges", "Timing the exchanges", &MachineRun::exchanges);
    add("sweep", "Timing decode steps in each layout", &MachineRun::sweep);
    add("projection", "Projecting those steps from one device", &MachineRun::projection);
    add("switch", "Timing switches", &MachineRun::switches);
    add("rollout", "Timing a rollout", &MachineRun::rollout);
  }

  // Returns what to tell the user.
  [[nodiscard]] std::string stop_early(const std::string& for_report, const std::string& cause) const {
    ReportJson document = document_;  // which a part may still be reading
    document["failure"] = for_report;
    save(std::move(document));
    return std::format("{}; what came before is in {}", cause, options_.output.string());
  }

  [[nodiscard]] double seconds_left_of(double minutes) const {
    return (60 * minutes) - (now_seconds() - start_seconds_);
  }

  void cut_to_fit(const MemoryLimits& limits) {
    const std::int64_t wanted = std::int64_t{options_.requests} * kRoomForARequest;
    std::string why;
    for (int layers = config_["num_hidden_layers"]; layers > 0; --layers) {
      config_["num_hidden_layers"] = layers;
      try {
        cache_tokens_ = tokens_in_either_layout(limits, config_, launch_);
        if (cache_tokens_ >= wanted) {
          return;
        }
        why = std::format("the KV cache holds {} tokens, and the sweep needs {}; lower --requests", cache_tokens_,
                          wanted);
      } catch (const Error& error) {
        why = error.what();
      }
    }
    throw Error("even with one layer, " + why);
  }

  void add(const char* key, const char* doing, ReportJson (MachineRun::*part)() const) {
    std::cout << std::format("\n[{:.0f} s] {}\n", now_seconds() - start_seconds_, doing) << std::flush;
    ReportJson results = (this->*part)();
    const std::scoped_lock lock(mutex_);
    document_[key] = std::move(results);
    save(document_);
  }

  void save(ReportJson document) const {
    document["seconds"] = now_seconds() - start_seconds_;
    if (!(std::ofstream(options_.output) << machine_page(document) << std::flush)) {
      throw Error(std::format("cannot write {}: {}", options_.output.string(), std::generic_category().message(errno)));
    }
  }

  [[nodiscard]] ReportJson check() const {
    ReportJson findings = ReportJson::array();
    const CheckOptions asked{
        .launch = launch_, .seconds = std::min(options_.minutes, 30.0), .fit_advice = options_.fit_advice};
    const bool passed = print_checkup(asked, [&](const Finding& finding) {
      findings.push_back(
          {{"result", finding.good ? "ok" : "FAILED"}, {"subject", finding.subject}, {"detail", finding.detail}});
    });
    return {{"passed", passed}, {"findings", findings}};
  }

  [[nodiscard]] ReportJson exchanges() const {
    Report report(false);
    report.begin_table("cases", {{"tokens", "tokens"},
                                 {"all-reduce us", "all_reduce_seconds", 1, 1e6},
                                 {"dispatch and combine us", "all_to_all_seconds", 1, 1e6}});
    for (const ExchangeTiming& timing :
         time_exchanges(*make_backend(launch_.device, launch_.backend), parse_model_spec(config_.dump()),
                        doubling(1, options_.requests))) {
      const ExchangeTiming published = published_exchanges(timing.tokens);
      report.add_row({{"tokens", timing.tokens},
                      {"all_reduce_seconds", timing.all_reduce_seconds},
                      {"all_to_all_seconds", timing.all_to_all_seconds},
                      {"projected_all_reduce_seconds", published.all_reduce_seconds},
                      {"projected_all_to_all_seconds", published.all_to_all_seconds}});
    }
    return report.finish();
  }

  [[nodiscard]] ReportJson sweep() const {
    return bench_sweep({.comparison = {launch_},
                        .batches = doubling(1, options_.requests),
                        .context_tokens = kSweepPromptTokens,
                        .graphs = {true},
                        .warm_up_steps = kSettlingSteps,
                        .steps = kSweepSteps});
  }

  [[nodiscard]] ReportJson projection() const {
    LaunchOptions launch = launch_;
    launch.hf_overrides = config_.dump();
    return bench_projection({launch, options_.requests, kSweepPromptTokens + kSettlingSteps});
  }

  [[nodiscard]] ReportJson switches() const {
    return bench_switch({.launch = launch_,
                         .requests = options_.requests,
                         .occupancies = {0, 50, 100},
                         .decoding = {options_.requests / 8, 1024}});
  }

  [[nodiscard]] ReportJson rollout() const {
    RolloutOptions rollout{.comparison = {launch_}, .requests = options_.requests, .tails = {kPapersTail}};
    std::vector<Point> steps;  // of all systems together
    for (const int batch : doubling(1, options_.requests)) {
      Point& step = steps.emplace_back(batch);
      for (const ReportJson& row : document_["sweep"]["cases"]) {
        step.y += row["requests"] == batch ? row.value("seconds", 0.0) : 0.0;
      }
    }
    const double seconds_left =
        seconds_left_of(std::min(options_.minutes, options_.max_minutes.value_or(options_.minutes)));
    rollout.scale = largest_scale(rollout_workload(options_.requests, kPapersTail), steps,
                                  seconds_left / kRolloutMargin, cache_tokens_);
    return bench_rollout(rollout);
  }

  const MachineOptions& options_;
  double start_seconds_ = now_seconds();
  LaunchOptions launch_;
  ReportJson config_;
  std::int64_t cache_tokens_ = 0;
  std::mutex mutex_;  // for writing the document and the report
  ReportJson document_;
};

}  // namespace

void bench_machine(const MachineOptions& options) {
  spdlog::set_level(spdlog::level::warn);
  MachineRun(options).run();
}

}  // namespace moebius
