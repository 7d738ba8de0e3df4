// The command lines of `moebius bench`.
#include <format>
#include <sstream>

#include "cli/advice.h"
#include "cli/bench/balance.h"
#include "cli/bench/comparison.h"
#include "cli/bench/machine/machine.h"
#include "cli/bench/machine/projection.h"
#include "cli/bench/step.h"
#include "cli/bench/switch.h"
#include "cli/bench/update.h"
#include "cli/nodes/flags.h"

namespace moebius {
namespace {

constexpr int kMostRequests = 1 << 20;

CLI::Validator modest() { return within(1e-3, 1e6, "a number from 0.001 to 1000000"); }

Load parse_load(const std::string& flag, const std::string& text) {
  Load load;
  char by = 0;
  std::istringstream in(text);
  in >> load.requests >> by >> load.prompt_tokens;
  if (in.fail() || !in.eof() || (by != 'x' && by != 'X') || load.requests < 1 || load.prompt_tokens < 1) {
    throw CLI::ValidationError(flag, "expected REQUESTSxTOKENS, such as 32x1024, not '" + text + "'");
  }
  return load;
}

CLI::Option* with_commas(CLI::Option* option) { return option->delimiter(',')->allow_extra_args(false)->take_all(); }

template <typename T>
CLI::Option* add_value(CLI::App& command, const std::string& flag, T& value, const CLI::Validator& check,
                       const std::string& help) {
  return command.add_option(flag, value, help)->check(check)->capture_default_str();
}

void add_loads_flag(CLI::App& command, const std::string& flag, std::vector<Load>& loads, const std::string& help) {
  const auto parse = [flag, &loads](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      loads.push_back(parse_load(flag, text));
    }
  };
  with_commas(command.add_option_function<std::vector<std::string>>(flag, parse, help))->type_name("NxTOKENS,...");
}

void add_decoding_flag(CLI::App& command, Load& load) {
  command
      .add_option_function<std::string>(
          "--decode", [&load](const std::string& text) { load = parse_load("--decode", text); },
          "The batch that decodes while gaps are timed, and its context")
      ->type_name("NxTOKENS")
      ->default_str(std::format("{}x{}", load.requests, load.prompt_tokens));
}

void add_engine_flags(CLI::App& command, LaunchOptions& options) {
  add_launch_flags(command, {OptionGroup::kModel, OptionGroup::kHardware, OptionGroup::kCapacity}, options);
}

void add_step_flags(CLI::App& command, BenchStepOptions& options) {
  add_engine_flags(command, options.launch);
  command.option_defaults()->group("Cases");
  add_loads_flag(command, "--decode", options.decodes,
                 "Batches to decode, and their contexts (default: 1x1024,32x1024)");
  add_loads_flag(command, "--prefill", options.prefills, "Prompts to prefill together, and their lengths");
  command.add_option("--mixed", options.arriving_tokens, "Also decode each batch while a prompt arrives in every step")
      ->type_name("TOKENS")
      ->check(at_least(1));
  command
      .add_option("--drafts", options.drafts,
                  "Verify so many drafts with each decode: random ones, or those of a draft layer")
      ->check(CLI::Range(1, kMaxDrafts));
  add_launch_flag(command, "--speculative-algorithm", options.launch);
  add_launch_flag(command, "--speculative-draft-model-path", options.launch);
  command.add_flag("--masked", options.masked,
                   "Also decode each batch with a mask for every token, as under a grammar");
  const auto choose = [&options](const std::string& word) {
    if (word != "both") {
      options.layouts = {word == "ep" ? Layout::kEp : Layout::kTp};
    }
  };
  add_choice(command, "--layout", {"both", "tp", "ep"}, choose, "One layout alone runs as with --no-switching");
  command.add_option("--temperature", options.sampling.temperature)->check(at_least(0))->capture_default_str();
  command.add_option("--top-p", options.sampling.top_p)->capture_default_str();

  command.option_defaults()->group("Measuring");
  command.add_option("--steps", options.steps, "Decode steps to take the mean of")
      ->check(at_least(1))
      ->capture_default_str();
  command.add_option("--rounds", options.rounds, "Prefills to take the median of")
      ->check(at_least(1))
      ->capture_default_str();
  const auto add_ceiling = [&](const std::string& flag, double& rate, double unit) {
    command
        .add_option_function<double>(
            flag, [&rate, unit](double value) { rate = value * unit; }, "A ceiling to use in place of the measured one")
        ->check(at_least(0));
  };
  add_ceiling("--read-gbps", options.ceilings.read_bytes_per_second, 1e9);
  add_ceiling("--tflops", options.ceilings.flops_per_second, 1e12);
  add_json_flag(command, options.json);
}

void add_comparison_flags(CLI::App& command, ComparisonOptions& options) {
  add_engine_flags(command, options.launch);
  add_launch_flags(command, {OptionGroup::kSwitching}, options.launch);
  command.option_defaults()->group("Cases");
  const std::vector<std::string> systems{"tp", "ep", "switching", "interactive", "rollout", "adaptive"};
  with_commas(add_value(command, "--systems", options.systems, CLI::IsMember(systems),
                        "switching follows the --switch flags; a policy's name, that policy's defaults"));
  add_json_flag(command, options.json);
}

void add_sweep_flags(CLI::App& command, SweepOptions& options) {
  add_comparison_flags(command, options.comparison);
  with_commas(add_value(command, "--batches", options.batches, at_least(1), "Requests that decode together"));
  add_value(command, "--context", options.context_tokens, at_least(1), "The tokens of each one's prompt");
  const auto choose = [&options](const std::string& word) {
    options.graphs = word == "both" ? std::vector{true, false} : std::vector{word == "on"};
  };
  add_choice(command, "--graphs", {"both", "on", "off"}, choose, "With CUDA graphs, or without");
  const CLI::Validator steps = within(1, 1e6, "a number from 1 to 1000000");
  add_value(command, "--warm-up-steps", options.warm_up_steps, steps, "Steps in which a policy can settle");
  add_value(command, "--steps", options.steps, steps, "Steps to take the mean of");
}

void add_rollout_flags(CLI::App& command, RolloutOptions& options) {
  add_comparison_flags(command, options.comparison);
  add_value(command, "--requests", options.requests,
            within(1, kMostRequests, std::format("a number from 1 to {}", kMostRequests)), "Prompts, all sent at once");
  with_commas(add_value(command, "--tails", options.tails, at_least(kMedianReplyTokens),
                        "99th percentiles of reply length; the median is 1510"));
  add_value(command, "--scale", options.scale, modest(), "Multiplies the lengths of replies");
}

void add_trace_flags(CLI::App& command, TraceOptions& options) {
  add_comparison_flags(command, options.comparison);
  CLI::Option* csv = command.add_option("--csv", options.csv, "Rows of TIMESTAMP, ContextTokens and GeneratedTokens")
                         ->type_name("FILE");
  Bursts& bursts = options.bursts;
  const CLI::Validator rate = within(0, 1e5, "a rate from 0 to 100000");
  const CLI::Validator seconds = within(0, 3600, "from 0 to 3600 seconds");
  add_value(command, "--burst-seconds", bursts.burst_seconds, seconds, "Of each of the two bursts")->excludes(csv);
  add_value(command, "--quiet-seconds", bursts.quiet_seconds, seconds, "Between them")->excludes(csv);
  add_value(command, "--first-rate", bursts.first_rate, rate, "Requests a second in the first burst")->excludes(csv);
  add_value(command, "--quiet-rate", bursts.quiet_rate, rate, "In the quiet period")->excludes(csv);
  add_value(command, "--second-rate", bursts.second_rate, rate, "In the second burst")->excludes(csv);
  add_value(command, "--speed-up", options.speed_up, modest(), "Divides the times of arrival");
  add_value(command, "--scale", options.scale, modest(), "Multiplies the lengths of replies");
  add_value(command, "--bin-seconds", options.bin_seconds, modest(), "The resolution of the JSON's figures over time");
}

void add_prefix_flags(CLI::App& command, PrefixOptions& options) {
  add_comparison_flags(command, options.comparison);
  command.remove_option(command.get_option("--enable-prefix-caching"));  // it runs both ways
  const CLI::Validator count = within(1, 1024, "a number from 1 to 1024");
  const CLI::Validator tokens = within(1, 1e6, "a number from 1 to 1000000");
  add_value(command, "--prompts", options.prompts.prompts, count, "Prompts, all sent at once");
  add_value(command, "--samples", options.prompts.samples, count, "Requests for each prompt");
  add_value(command, "--prompt-tokens", options.prompts.prompt_tokens, tokens, "The length of a prompt");
  add_value(command, "--reply-tokens", options.prompts.reply_tokens, tokens, "The length of a reply");
  add_value(command, "--rounds", options.rounds, count, "Runs to take the median of");
}

void add_bench_switch_flags(CLI::App& command, BenchSwitchOptions& options) {
  add_engine_flags(command, options.launch);
  command.option_defaults()->group("Cases");
  add_value(command, "--requests", options.requests, at_least(1), "That share the cache while phases are timed");
  with_commas(add_value(command, "--occupancies", options.occupancies, within(0, 100, "a percentage"),
                        "How full the cache is, in percent"));
  add_value(command, "--rounds", options.rounds, within(1, 1000, "a number from 1 to 1000"),
            "Switches to take the median of");
  add_decoding_flag(command, options.decoding);
  add_json_flag(command, options.json);
}

void add_balance_flags(CLI::App& command, BenchBalanceOptions& options) {
  add_engine_flags(command, options.launch);
  command.option_defaults()->group("Cases");
  with_commas(add_value(command, "--layouts", options.layouts, CLI::IsMember({"tp", "ep"}), "In which experts swap"));
  add_decoding_flag(command, options.decoding);
  add_value(command, "--distinct-tokens", options.distinct_tokens, within(1, 1024, "a number from 1 to 1024"),
            "In prompts and replies; the fewer, the more skewed the routing");
  add_value(command, "--steps", options.steps, within(1, 1e6, "a number from 1 to 1000000"), "Steps to decode for");
  add_json_flag(command, options.json);
}

void add_update_flags(CLI::App& command, BenchUpdateOptions& options) {
  add_engine_flags(command, options.launch);
  command.option_defaults()->group("Cases");
  with_commas(add_value(command, "--layouts", options.layouts, CLI::IsMember({"tp", "ep"}), "In which to update"));
  with_commas(add_value(command, "--bucket-mib", options.bucket_mib, at_least(1), "The most that a bucket holds"));
  add_value(command, "--trainer-dtype", options.dtype, CLI::IsMember({"bfloat16", "float16", "float32"}),
            "Of the tensors that are sent");
  add_value(command, "--rounds", options.rounds, within(1, 1000, "a number from 1 to 1000"),
            "Updates to take the median of, after the first");
  add_json_flag(command, options.json);
}

void add_papers_model_flags(CLI::App& command, LaunchOptions& launch, int& requests) {
  add_launch_flag(command, "--hf-overrides", launch)->description("Merged over Qwen3-235B-A22B's config.json");
  add_value(command, "--requests", requests, within(8, 8192, "a number from 8 to 8192"), "The largest batch");
}

void add_projection_flags(CLI::App& command, ProjectionOptions& options) {
  add_papers_model_flags(command, options.launch, options.requests);
  add_value(command, "--context", options.context_tokens, within(1, 32000, "a number from 1 to 32000"),
            "The tokens of each request");
  add_launch_flag(command, "--device", options.launch);
  add_json_flag(command, options.json);
}

void add_machine_flags(CLI::App& command, MachineOptions& options) {
  options.fit_advice = advice_fitter(command);
  command.add_option("--output", options.output, "The report, a web page")->type_name("FILE")->capture_default_str();
  add_value(command, "--minutes", options.minutes, within(0, 1440, "from 0 to 1440 minutes"),
            "The time to aim for; the rollout's replies are shortened to fit");
  command
      .add_option("--max-minutes", options.max_minutes,
                  "When to stop with the report so far (default: 15, or 1.5 times --minutes if that is more)")
      ->check(within(0, 2880, "from 0 to 2880 minutes"));
  add_papers_model_flags(command, options.launch, options.requests);
  add_launch_flags(command, {OptionGroup::kHardware}, options.launch);
  add_launch_flag(command, "--kv-cache-tokens", options.launch);
}

}  // namespace

void add_bench_commands(CLI::App& app, Action& action) {
  CLI::App& bench = *app.add_subcommand("bench", "Measure speed")->require_subcommand(1);
  add_spanning_command(bench, "step", "Time whole steps against the hardware's roofline", action, add_step_flags,
                       bench_step);
  add_spanning_command(bench, "sweep", "Compare the layouts over batch sizes", action, add_sweep_flags, bench_sweep);
  add_spanning_command(bench, "rollout", "Compare them on a batch with a long tail", action, add_rollout_flags,
                       bench_rollout);
  add_spanning_command(bench, "trace", "Compare them on bursts or a recorded trace", action, add_trace_flags,
                       bench_trace);
  add_spanning_command(bench, "prefix", "Compare the prefix cache on and off", action, add_prefix_flags, bench_prefix);
  add_spanning_command(bench, "switch", "Time switches by phase, and the gaps that they leave", action,
                       add_bench_switch_flags, bench_switch);
  add_spanning_command(bench, "balance", "Time the gaps that balancing the experts leaves", action, add_balance_flags,
                       bench_balance);
  add_command(bench, "update", "Time updates of the weights from device memory", action, add_update_flags,
              bench_update);
  add_command(bench, "projection", "Estimate steps on eight GPUs from one", action, add_projection_flags,
              bench_projection);
  add_spanning_command(bench, "machine", "Test this machine, repeat the paper's benchmarks and write a report", action,
                       add_machine_flags, bench_machine);
}

}  // namespace moebius
