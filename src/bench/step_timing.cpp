#include "bench/step_timing.h"

#include <algorithm>
#include <latch>
#include <memory>
#include <vector>

namespace moebius {
namespace {

// Of everything between two marks, taken as `steps` steps.
StepTiming timing_between(const Mark& first, const Mark& last, int steps, const Engine& engine, StepWork work) {
  const double seconds = last.seconds - first.seconds;
  const auto engine_steps = static_cast<double>(last.status.steps - first.status.steps);
  work.experts_used =
      (last.status.experts_used - first.status.experts_used) / engine_steps / engine.model().own_layers();
  work.drafts = static_cast<double>(last.status.drafting.drafts - first.status.drafting.drafts) / steps / work.requests;
  work.kv_format = engine.capacity().kv_format;
  return {.work = work,
          .seconds = seconds / steps,
          .launch_seconds = (last.status.launch_seconds - first.status.launch_seconds) / engine_steps,
          .idle_share = std::max(0.0, 1.0 - ((last.status.device_seconds - first.status.device_seconds) / seconds)),
          .layout = last.status.layout,
          .switches = last.status.switches - first.status.switches};
}

}  // namespace

StepTiming time_decode(Engine& engine, std::optional<Layout> layout, const Load& load, int steps, int warm_up_steps) {
  if (load.arriving_tokens > 0) {
    engine.validate(random_request(engine.model(), 0, load.arriving_tokens, 1));
  }
  Mark first;
  Mark last;
  const int last_step = warm_up_steps + steps;
  const auto arrivals = std::make_shared<std::latch>(load.arriving_tokens > 0 ? last_step + 1 : 0);
  const Mark start = decode_together(engine, layout, load, last_step, [&](int step) {
    (step <= warm_up_steps ? first : last) = mark(engine);
    if (load.arriving_tokens > 0) {
      engine.submit(random_request(engine.model(), load.requests + step, load.arriving_tokens, 1),
                    [arrivals](const Output& output) { arrivals->count_down(output.finish ? 1 : 0); });
    }
  });
  arrivals->wait();
  const auto generated = static_cast<double>(first.status.generated_tokens - start.status.generated_tokens);
  const double cached_tokens = load.prompt_tokens + (generated / load.requests) + ((steps - 3) / 2.0);
  return timing_between(first, last, steps, engine, {load.requests, 1, cached_tokens});
}

StepTiming time_prefill(Engine& engine, Layout layout, const Load& load, int rounds) {
  std::vector<StepTiming> timings;
  for (int round = 0; round <= rounds; ++round) {
    Mark last;
    const Mark first = prefill_together(engine, layout, load, [&] { last = mark(engine); });
    if (round > 0) {
      timings.push_back(timing_between(first, last, 1, engine, {load.requests, load.prompt_tokens}));
    }
  }
  std::ranges::sort(timings, {}, &StepTiming::seconds);
  return timings[rounds / 2];
}

}  // namespace moebius
