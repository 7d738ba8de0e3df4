#include "bench/planning.h"

#include <array>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "bench/lockstep.h"
#include "bench/statistics.h"
#include "schedule/scheduler.h"

namespace moebius {
namespace {

// Each request fills two pages in them.
constexpr int kTimedSteps = 2 * kPageTokens;
constexpr int kPlannedReplyTokens = 2 * kTimedSteps;

Capacity capacity_for(const SampledPrompts& load) {
  const int tokens = load.prompt_tokens + kPlannedReplyTokens;
  const int per_rank = ceil_div(load.requests(), kMaxLocalRanks);
  const int ep_pages = (per_rank + ceil_div(per_rank, 8)) * pages_for(tokens);
  const int tp_pages = ep_pages * kMaxLocalRanks;
  return {.ranks = kMaxLocalRanks,
          .layers = 1,
          .tp_pages = tp_pages,
          .ep_pages = ep_pages,
          .max_request_tokens = tokens,
          .slots = load.requests(),
          .slots_per_rank = per_rank,
          .logits_rows_per_rank = per_rank,
          .tp_step_tokens = tp_pages * kPageTokens,
          .ep_step_tokens = ep_pages * kPageTokens};
}

class DryRun {
 public:
  DryRun(const ModelSpec& model, const SampledPrompts& load, bool prefix_cache)
      : model_(model), load_(load), scheduler_(capacity_for(load), Layout::kTp, prefix_cache) {}

  // Returns once all are admitted.
  void add(int first_prompt, int samples, int max_tokens) {
    for (int i = 0; i < load_.requests(); ++i) {
      scheduler_.add(++last_id_, random_request(model_, first_prompt + (i / samples), load_.prompt_tokens, max_tokens),
                     outputs_);
    }
    while (scheduler_.waiting() > 0) {
      time_step();
    }
  }

  double time_step() {
    const double start_seconds = now_seconds();
    StepResult result{.chosen = std::vector<TokenLogprob>(scheduler_.plan_step().value().logits_rows.size())};
    for (TokenLogprob& chosen : result.chosen) {
      chosen.token = last_token_++;  // so that no two replies are alike
    }
    outputs_.clear();
    scheduler_.apply(result, outputs_);
    return now_seconds() - start_seconds;
  }

  double time_switch() {
    const double start_seconds = now_seconds();
    check(std::holds_alternative<PlannedSwitch>(scheduler_.plan_switch(SwitchKind::kForced)), "both layouts have room");
    return now_seconds() - start_seconds;
  }

 private:
  const ModelSpec& model_;
  SampledPrompts load_;
  Scheduler scheduler_;
  std::vector<Output> outputs_;
  RequestId last_id_ = 0;
  TokenId last_token_ = 0;
};

}  // namespace

PlanningTimes time_planning(const ModelSpec& model, const SampledPrompts& load, bool prefix_cache, int rounds) {
  std::array<std::vector<double>, 3> times;
  for (int round = 0; round < rounds; ++round) {
    DryRun run(model, load, prefix_cache);
    run.add(load.requests(), 1, 1);
    run.add(2 * load.requests(), 1, 1);
    run.add(0, load.samples, kPlannedReplyTokens);
    run.time_step();
    std::array<double, kTimedSteps> steps{};
    for (double& seconds : steps) {
      seconds = run.time_step();
    }
    times[0].push_back(mean(steps));
    times[1].push_back(run.time_switch());
    times[2].push_back(run.time_switch());
  }
  return {quantile(times[0], 0.5), quantile(times[1], 0.5), quantile(times[2], 0.5)};
}

}  // namespace moebius
