// `moebius bench sweep`: a decode step's time over batch sizes.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "bench/step_timing.h"
#include "cli/bench/comparison.h"
#include "cli/bench/systems.h"

namespace moebius {
namespace {

// Nothing if the batch does not fit this system, as TP's smaller cache may mean.
std::optional<StepTiming> time_batch(Engine& engine, const std::string& system, int batch,
                                     const SweepOptions& options) {
  try {
    return time_decode(engine, static_layout(system), {batch, options.context_tokens}, options.steps,
                       options.warm_up_steps);
  } catch (const Error& error) {
    if (engine.status().failure) {
      throw;
    }
    spdlog::warn("{} skips a batch: {}", system, error.what());
    return std::nullopt;
  }
}

}  // namespace

ReportJson bench_sweep(const SweepOptions& options) {
  Report report(options.comparison.json);
  Systems systems(options.comparison.launch, "sweep", report);
  report.set("context_tokens", options.context_tokens);
  const bool may_use_graphs = systems.has_graphs() && systems.launch().engine.runtime.graphs;
  const std::vector<bool> graph_choices = may_use_graphs ? options.graphs : std::vector{false};
  const std::vector<std::string> order = statics_first(options.comparison.systems);
  const bool has_both_statics =
      std::ranges::all_of(kLayouts, [&](Layout layout) { return std::ranges::count(order, name(layout)) > 0; });
  report.begin_table("cases", {{"system     ", "system"},
                               {"graphs", "graphs"},
                               {"requests", "requests"},
                               {"layout", "layout"},
                               {" step ms", "seconds", 3, 1e3},
                               {"over the better static", "over_better_static", 3},
                               {"switches", "switches"}});
  report.show_progress(graph_choices.size() * order.size() * options.batches.size());

  for (const bool graphs : graph_choices) {
    systems.launch().engine.runtime.graphs = graphs;
    std::map<int, double> better_static;
    for (const std::string& system : order) {
      const std::unique_ptr<Engine> engine = systems.start(system);
      for (const int batch : options.batches) {
        ReportJson row{{"system", system}, {"graphs", graphs ? "on" : "off"}, {"requests", batch}};
        if (const std::optional<StepTiming> timing = time_batch(*engine, system, batch, options)) {
          row.update({{"layout", name(timing->layout)},
                      {"seconds", timing->seconds},
                      {"switches", timing->switches},
                      {"cached_tokens", timing->work.cached_tokens},
                      {"experts_per_layer", timing->work.experts_used}});
          if (static_layout(system)) {
            double& better = better_static.try_emplace(batch, timing->seconds).first->second;
            better = std::min(better, timing->seconds);
          } else if (has_both_statics && better_static.contains(batch)) {
            row["over_better_static"] = timing->seconds / better_static[batch];
          }
        }
        report.add_row(std::move(row));
      }
    }
  }
  return report.finish();
}

}  // namespace moebius
