// `moebius bench trace`: latencies over time, under arrivals that come in bursts or from a recorded trace.
#include <cerrno>
#include <cmath>
#include <format>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "bench/workload/trace_file.h"
#include "cli/bench/comparison.h"
#include "cli/bench/systems.h"

namespace moebius {
namespace {

Workload read_csv(const std::filesystem::path& path) {
  try {
    std::ifstream file(path);
    file.peek();  // a folder opens, and fails only when read
    if (!file) {
      throw Error(std::generic_category().message(errno));
    }
    return read_trace(file);
  } catch (const Error& error) {
    throw Error(std::format("cannot read the trace {}: {}", path.string(), error.what()));
  }
}

ReportJson json_of(const Period& period) {
  return {{"arrivals", period.arrivals},
          {"mean_first_token_seconds", period.mean_first_token_seconds},
          {"p99_first_token_seconds", period.p99_first_token_seconds},
          {"mean_gap_seconds", period.mean_gap_seconds},
          {"longest_gap_seconds", period.longest_gap_seconds},
          {"highest_load", period.highest_load},
          {"ep_share", period.ep_share}};
}

// The first burst's replies last into the quiet period, so only its second half counts as quiet.
ReportJson phases_of(const Workload& workload, const Replay& run, const TraceOptions& options) {
  const double burst = options.bursts.burst_seconds / options.speed_up;
  const double quiet = options.bursts.quiet_seconds / options.speed_up;
  return {
      {"first_burst_first_token_seconds", summarise(workload, run, 0, burst).mean_first_token_seconds},
      {"quiet_gap_seconds", summarise(workload, run, burst + (quiet / 2), burst + quiet).mean_gap_seconds},
      {"second_burst_first_token_seconds", summarise(workload, run, burst + quiet, HUGE_VAL).mean_first_token_seconds}};
}

}  // namespace

void bench_trace(const TraceOptions& options) {
  Workload workload =
      with_replies_scaled(options.csv ? read_csv(*options.csv) : bursty_workload(options.bursts), options.scale);
  if (workload.empty()) {
    throw Error("no request arrives at these rates; raise --first-rate or --burst-seconds");
  }
  std::int64_t prompt_tokens = 0;
  for (Arrival& arrival : workload) {
    arrival.seconds /= options.speed_up;
    prompt_tokens += arrival.prompt_tokens;
  }

  Report report(options.comparison.json);
  const Systems systems(options.comparison.launch, "trace", report);
  report.say(std::format("{} requests with {} prompt tokens arrive over {:.3f} s", workload.size(), prompt_tokens,
                         workload.back().seconds));
  report.set("prompt_tokens", prompt_tokens);
  report.set("last_arrival_seconds", workload.back().seconds);
  report.set("bin_seconds", options.bin_seconds);
  std::vector<Column> columns{{"system     ", "system"},
                              {"TTFT ms", "mean_first_token_seconds", 1, 1e3},
                              {"p99 TTFT", "p99_first_token_seconds", 1, 1e3},
                              {"ms a token", "mean_gap_seconds", 2, 1e3},
                              {"longest gap", "longest_gap_seconds", 1, 1e3},
                              {"switches", "switches"},
                              {"preemptions", "preemptions"}};
  if (!options.csv) {
    columns.insert(columns.end(), {{"burst 1 TTFT", "first_burst_first_token_seconds", 1, 1e3},
                                   {"quiet ms a token", "quiet_gap_seconds", 2, 1e3},
                                   {"burst 2 TTFT", "second_burst_first_token_seconds", 1, 1e3}});
  }
  report.begin_table("cases", std::move(columns));

  for (const std::string& system : options.comparison.systems) {
    const Replay run = replay(*systems.start(system), workload, show_tokens(system));
    ReportJson row{{"system", system},
                   {"seconds", run.seconds},
                   {"tokens", run.deliveries.back().tokens_so_far},
                   {"switches", run.switches},
                   {"preemptions", run.preemptions}};
    row.update(json_of(summarise(workload, run, 0, HUGE_VAL)));
    if (!options.csv) {
      row.update(phases_of(workload, run, options));
    }
    for (int bin = 0; bin * options.bin_seconds <= run.seconds; ++bin) {
      row["bins"].push_back(
          json_of(summarise(workload, run, bin * options.bin_seconds, (bin + 1) * options.bin_seconds)));
    }
    report.add_row(std::move(row));
  }
  report.finish();
}

}  // namespace moebius
