// `moebius bench rollout`: the time to finish one batch of prompts whose replies have a heavy tail.
#include <algorithm>
#include <cmath>
#include <format>
#include <map>

#include "cli/bench/comparison.h"
#include "cli/bench/systems.h"

namespace moebius {
namespace {

// The load and the layout whenever the layout changes, or the load has by a twentieth.
ReportJson timeline_of(const Replay& run) {
  ReportJson points = ReportJson::array();
  const Delivery* last = nullptr;
  for (const Delivery& now : run.deliveries) {
    if (last == nullptr || now.layout != last->layout || 20 * std::abs(now.load - last->load) > last->load) {
      points.push_back({{"seconds", now.seconds}, {"load", now.load}, {"layout", name(now.layout)}});
      last = &now;
    }
  }
  return points;
}

}  // namespace

ReportJson bench_rollout(const RolloutOptions& options) {
  Report report(options.comparison.json);
  const Systems systems(options.comparison.launch, "rollout", report);
  report.set("requests", options.requests);
  report.set("scale", options.scale);
  report.begin_table("cases", {{"system     ", "system"},
                               {"p99 reply", "p99_reply_tokens"},
                               {" seconds", "seconds", 2},
                               {"tokens/s", "tokens_per_second"},
                               {"TTFT ms", "mean_first_token_seconds", 1, 1e3},
                               {"ms a token", "mean_gap_seconds", 2, 1e3},
                               {"switches", "switches"},
                               {"preemptions", "preemptions"},
                               {"gain on the better static", "gain_on_better_static", 3},
                               {"over free switching", "over_free_switching", 3}});

  std::map<std::pair<int, Layout>, Replay> statics;
  for (const std::string& system : statics_first(options.comparison.systems)) {
    for (const int tail : options.tails) {
      const Workload workload = with_replies_scaled(rollout_workload(options.requests, tail), options.scale);
      const Replay run = replay(*systems.start(system), workload, show_tokens(std::format("{}, p99 {}", system, tail)));
      const std::int64_t tokens = run.deliveries.back().tokens_so_far;
      const Period whole = summarise(workload, run, 0, HUGE_VAL);
      ReportJson row{{"system", system},
                     {"p99_reply_tokens", tail},
                     {"seconds", run.seconds},
                     {"tokens", tokens},
                     {"tokens_per_second", static_cast<double>(tokens) / run.seconds},
                     {"mean_first_token_seconds", whole.mean_first_token_seconds},
                     {"mean_gap_seconds", whole.mean_gap_seconds},
                     {"switches", run.switches},
                     {"preemptions", run.preemptions}};
      const auto tp = statics.find({tail, Layout::kTp});
      const auto ep = statics.find({tail, Layout::kEp});
      if (const std::optional<Layout> layout = static_layout(system)) {
        statics[{tail, *layout}] = run;
      } else if (tp != statics.end() && ep != statics.end()) {
        const double free_seconds = seconds_with_free_switches(tp->second, ep->second);
        row.update({{"gain_on_better_static", std::min(tp->second.seconds, ep->second.seconds) / run.seconds},
                    {"free_switching_seconds", free_seconds},
                    {"over_free_switching", run.seconds / free_seconds}});
      }
      row["timeline"] = timeline_of(run);
      report.add_row(std::move(row));
    }
  }
  return report.finish();
}

}  // namespace moebius
