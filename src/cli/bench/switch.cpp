#include "cli/bench/switch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>

#include "base/clock.h"
#include "base/error.h"
#include "bench/switch_timing.h"
#include "cli/bench/systems.h"
#include "runtime/startup.h"

namespace moebius {
namespace {

constexpr std::array<std::pair<Transfer, const char*>, 3> kTransfers{
    {{Transfer::kDoubleBuffered, "double-buffered"}, {Transfer::kStaged, "staged"}, {Transfer::kDirect, "direct"}}};

struct Restart {
  double seconds = 0.0;
  double capture_seconds = 0.0;
};

ReportJson phases_row(const SwitchTiming& timing, double copy_rate) {
  const SwitchCost& cost = timing.cost;
  // The copy rate counts reads and writes.
  const auto of_copy_rate = [&](std::uint64_t bytes, double seconds) {
    return bytes == 0 ? NAN : 2.0 * static_cast<double>(bytes) / seconds / copy_rate;
  };
  return {{"occupancy", timing.occupancy},
          {"requests", timing.requests},
          {"host_seconds", timing.plan_seconds + cost.tables_seconds},
          {"weights_seconds", cost.weights_seconds},
          {"kv_seconds", cost.kv_seconds},
          {"weight_bytes", cost.weight_bytes},
          {"kv_bytes", cost.kv_bytes},
          {"weights_of_copy_rate", of_copy_rate(cost.weight_bytes, cost.weights_seconds)},
          {"kv_of_copy_rate", of_copy_rate(cost.kv_bytes, cost.kv_seconds)}};
}

// Returns the fastest of its starts. Each has the cache of the one before, unless its buffers leave less room.
Restart report_phases(Systems& systems, const BenchSwitchOptions& options, double copy_rate, Report& report) {
  report.begin_table("phases", {{"transfer       ", "transfer"},
                                {"transport ", "transport"},
                                {"to", "to"},
                                {"cache %", "occupancy", 0, 100},
                                {"requests", "requests"},
                                {"host ms", "host_seconds", 2, 1e3},
                                {"weights ms", "weights_seconds", 2, 1e3},
                                {"  KV ms", "kv_seconds", 2, 1e3},
                                {"weights % of copy rate", "weights_of_copy_rate", 0, 100},
                                {"KV %", "kv_of_copy_rate", 0, 100}});
  report.show_progress(kTransfers.size() * options.occupancies.size() * kLayouts.size());
  Restart fastest{.seconds = HUGE_VAL};
  RuntimeOptions runtime = systems.launch().engine.runtime;
  DeploymentOptions wanted = runtime.deployment;
  for (const auto& [transfer, word] : kTransfers) {
    runtime.deployment.transfer = transfer;
    const double start_seconds = now_seconds();
    std::unique_ptr<Backend> hardware = systems.make_hardware_for(transfer);
    const bool has_links = hardware->has_links();
    if (has_links && transfer == Transfer::kDirect) {
      break;
    }
    if (!wanted.kv_cache_tokens) {
      wanted.transfer = transfer;
      const Deployment most = fit_to_memory(*hardware, systems.model(), wanted);
      runtime.deployment.gathers = wanted.gathers = !most.sharding.gathering.empty();
      // Free memory wanders a little from start to start.
      const std::int64_t tokens = most.capacity.total_pages(Layout::kEp) * kPageTokens * 99 / 100;
      runtime.deployment.kv_cache_tokens = std::min(tokens, runtime.deployment.kv_cache_tokens.value_or(tokens));
    }
    RankGroup ranks(std::move(hardware), systems.model(), runtime);
    if (const double seconds = now_seconds() - start_seconds; seconds < fastest.seconds) {
      fastest = {seconds, ranks.capture_seconds()};
    }

    for (const double percent : options.occupancies) {
      const auto timings =
          time_switches(ranks, options.requests, percent / 100, options.rounds, options.launch.engine.prefix_cache);
      for (const Layout to : {Layout::kEp, Layout::kTp}) {
        ReportJson row{{"transfer", word}, {"transport", has_links ? "collective" : "direct"}, {"to", name(to)}};
        row.update(phases_row(timings[static_cast<int>(to)], copy_rate));
        report.add_row(std::move(row));
      }
    }
  }
  return fastest;
}

std::array<SwitchGap, 2> gaps_of(Engine& engine, const Load& load) {
  try {
    return time_gaps(engine, load);
  } catch (const Error& error) {
    throw Error(std::format("with --decode {}x{}: {}", load.requests, load.prompt_tokens, error.what()));
  }
}

void report_gaps(Systems& systems, const Load& load, Report& report) {
  report.begin_table("gaps", {{"mode   ", "mode"},
                              {"to", "to"},
                              {"step before ms", "step_before_seconds", 2, 1e3},
                              {"after", "step_after_seconds", 2, 1e3},
                              {"longest gap", "longest_gap_seconds", 2, 1e3},
                              {"over the faster step", "gap_over_step", 2},
                              {"moves", "moves"},
                              {"switch ms", "elapsed_seconds", 1, 1e3}});
  EngineOptions& engine = systems.launch().engine;
  engine.pinned = true;
  engine.policy.high = 1;  // a threshold that is given needs no calibration
  for (const auto& [mode, word] : {std::pair{SwitchMode::kPaused, "paused"}, {SwitchMode::kRolling, "rolling"}}) {
    engine.switch_mode = mode;
    const auto gaps = gaps_of(*systems.start("switching"), load);
    for (const Layout to : {Layout::kEp, Layout::kTp}) {
      const SwitchGap& gap = gaps[static_cast<int>(to)];
      report.add_row(
          {{"mode", word},
           {"to", name(to)},
           {"requests", load.requests},
           {"prompt_tokens", load.prompt_tokens},
           {"step_before_seconds", gap.step_before_seconds},
           {"step_after_seconds", gap.step_after_seconds},
           {"longest_gap_seconds", gap.longest_gap_seconds},
           {"gap_over_step", gap.longest_gap_seconds / std::min(gap.step_before_seconds, gap.step_after_seconds)},
           {"moves", gap.report.moves},
           {"elapsed_seconds", gap.report.elapsed_seconds}});
    }
  }
}

}  // namespace

ReportJson bench_switch(const BenchSwitchOptions& options) {
  Report report(options.json);
  Systems systems(options.launch, "switch", report);
  const double copy_rate = systems.make_hardware()->measure_ceilings().copy_bytes_per_second;
  report.say(std::format("Copy rate: {:.1f} GB/s, reads and writes together", copy_rate / 1e9));
  report.set("copy_bytes_per_second", copy_rate);

  report_gaps(systems, options.decoding, report);  // first, since its batch may not fit
  const Restart restart = report_phases(systems, options, copy_rate, report);
  report.say(
      std::format("\nA restart within this process takes {:.2f} s, of which {:.2f} s capture both layouts' graphs",
                  restart.seconds, restart.capture_seconds));
  report.set("restart_seconds", restart.seconds);
  report.set("capture_seconds", restart.capture_seconds);
  return report.finish();
}

}  // namespace moebius
