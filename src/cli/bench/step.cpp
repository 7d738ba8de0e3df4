#include "cli/bench/step.h"

#include <algorithm>
#include <format>

#include "cli/report.h"

namespace moebius {
namespace {

// A deployment for these cases and no more: one layout needs no switching, and spare slots cost memory.
LaunchOptions fit_to_cases(const BenchStepOptions& options, const std::vector<Layout>& layouts) {
  LaunchOptions launch = options.launch;
  DeploymentOptions& deployment = launch.engine.runtime.deployment;
  launch.engine.pinned = true;
  launch.engine.policy.high = 1;  // a threshold that is given needs no calibration
  deployment.first_layout = layouts[0];
  deployment.switching = std::ranges::count(layouts, layouts[0]) < std::ssize(layouts);
  deployment.gathers = deployment.gathers.value_or(false);
  if (DraftOptions& drafting = deployment.drafting; options.drafts > 0 || drafting.method != DraftMethod::kNone) {
    drafting.method = drafting.method == DraftMethod::kNone ? DraftMethod::kRandom : drafting.method;
    drafting.drafts = options.drafts > 0 ? std::optional(options.drafts) : std::nullopt;
    drafting.adapts = false;
    launch.engine.prefix_cache = false;  // drafts stop short of each snapshot
  }
  int most = 1;
  for (const auto* loads : {&options.decodes, &options.prefills}) {
    for (const Load& load : *loads) {
      most = std::max(most, load.requests);
    }
  }
  constexpr int kArrivalsAtOnce = 4;
  deployment.max_num_seqs =
      std::min(deployment.max_num_seqs, most + (options.arriving_tokens > 0 ? kArrivalsAtOnce : 0));
  return launch;
}

}  // namespace

void bench_step(const BenchStepOptions& given) {
  BenchStepOptions options = given;
  if (options.decodes.empty() && options.prefills.empty()) {
    options.decodes = {{1, 1024}, {32, 1024}};
  }
  std::vector<Layout> layouts = options.layouts.empty() ? std::vector{Layout::kTp, Layout::kEp} : options.layouts;
  LaunchOptions launch = fit_to_cases(options, layouts);
  auto [backend, folder] = prepare_launch(launch);
  const int ranks = backend->ranks();
  if (ranks == 1 && options.layouts.empty()) {
    layouts = {Layout::kTp};
    launch.engine.runtime.deployment.switching = false;
  }
  const ModelSpec model = read_model_spec(folder, launch.model_options());

  Ceilings ceilings = backend->measure_ceilings();
  for (const auto rate : {&Ceilings::read_bytes_per_second, &Ceilings::flops_per_second}) {
    ceilings.*rate = options.ceilings.*rate > 0.0 ? options.ceilings.*rate : ceilings.*rate;
  }
  const std::string hardware = backend->description();
  Engine engine(std::move(backend), model, launch.engine);
  Report report(options.json);
  report.say(std::format("{}\nCeilings: {:.1f} GB/s read, {:.3f} TFLOP/s", hardware,
                         ceilings.read_bytes_per_second / 1e9, ceilings.flops_per_second / 1e12));
  report.set("hardware", hardware);
  report.set("read_bytes_per_second", ceilings.read_bytes_per_second);
  report.set("flops_per_second", ceilings.flops_per_second);
  report.begin_table("cases", {{"layout", "layout"},
                               {"phase  ", "phase"},
                               {"requests", "requests"},
                               {"tokens", "prompt_tokens"},
                               {"drafts", "drafts", 1},
                               {" time ms", "seconds", 3, 1e3},
                               {"roofline ms", "floor_seconds", 3, 1e3},
                               {"ratio", "ratio", 2},
                               {"experts a layer", "experts_per_layer", 1},
                               {"device idle %", "idle_share", 1, 100},
                               {"launch ms", "launch_seconds", 3, 1e3}});
  for (const Layout layout : layouts) {
    const auto run = [&](const char* phase, const std::vector<Load>& loads, const auto& time) {
      for (Load load : loads) {
        load.sampling = options.sampling;
        const StepTiming timing = time(load);
        const double roofline = roofline_seconds(model, ranks, layout, timing.work, ceilings);
        report.add_row({{"layout", name(layout)},
                        {"phase", phase},
                        {"requests", load.requests},
                        {"prompt_tokens", load.prompt_tokens},
                        {"drafts", timing.work.drafts},
                        {"seconds", timing.seconds},
                        {"floor_seconds", roofline},
                        {"ratio", timing.seconds / roofline},
                        {"experts_per_layer", timing.work.experts_used},
                        {"idle_share", timing.idle_share},
                        {"launch_seconds", timing.launch_seconds}});
      }
    };
    run("decode", options.decodes, [&](const Load& load) { return time_decode(engine, layout, load, options.steps); });
    if (options.arriving_tokens > 0) {
      run("mixed", options.decodes, [&](Load load) {
        load.arriving_tokens = options.arriving_tokens;
        return time_decode(engine, layout, load, options.steps);
      });
    }
    if (options.masked) {
      run("masked", options.decodes, [&](Load load) {
        load.masked = true;
        return time_decode(engine, layout, load, options.steps);
      });
    }
    run("prefill", options.prefills,
        [&](const Load& load) { return time_prefill(engine, layout, load, options.rounds); });
  }
  report.finish();
}

}  // namespace moebius
