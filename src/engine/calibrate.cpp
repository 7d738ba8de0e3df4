#include "engine/calibrate.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/random.h"
#include "schedule/sequence.h"

namespace moebius {
namespace {

constexpr int kContextTokens = 512;
constexpr int kLongContextTokens = 4096;
constexpr int kLongContextRequests = 64;
constexpr int kPromptTokens = 512;

// Slow hardware gets fewer sizes, fewer steps of each, and shorter prompts.
constexpr double kDecodesSeconds = 1.0;
constexpr double kProbeSeconds = 0.15;
constexpr int kMostSteps = 5;

// Requests that each run their last `rows` tokens, on whatever their pages hold.
struct Probe {
  int requests = 0;
  int tokens = 0;
  int rows = 1;
};

class Prober {
 public:
  Prober(RankGroup& ranks, Watchdog& watchdog, Layout layout)
      : ranks_(ranks), watchdog_(watchdog), capacity_(ranks.capacity()), layout_(layout) {}

  [[nodiscard]] int most_rows() const {
    return std::min(capacity_.tp_step_tokens, capacity_.ep_step_tokens * capacity_.ranks);
  }
  [[nodiscard]] int most_requests() const { return std::min({capacity_.seats, capacity_.tp_pages, most_rows()}); }
  // These two shorten the requests until they fit both layouts.
  [[nodiscard]] Probe decodes(int requests, int tokens) const {
    const int pages = std::min({capacity_.tp_pages / requests, capacity_.ep_pages / ceil_div(requests, capacity_.ranks),
                                capacity_.pages_per_seat()});
    return {requests, std::min({tokens, pages * kPageTokens, capacity_.max_request_tokens})};
  }
  [[nodiscard]] Probe prompts(int requests, int rows) const {
    const int most = capacity_.ep_step_tokens / ceil_div(requests, capacity_.ranks);
    const int tokens = decodes(requests, std::clamp(rows / requests, 1, most)).tokens;
    return {requests, tokens, tokens};
  }

  // The fastest of a few steps. The first starts on an empty pipeline, and does not count.
  TimedStep time(const Probe& probe) {
    const double start_seconds = now_seconds();
    const auto first = plan(probe, true);
    TimedStep timed{.work = work_of(*first), .seconds = std::numeric_limits<double>::max()};
    ranks_.launch(first);
    ranks_.launch(plan(probe, false));
    collect();
    for (int launched = 2, collected = 1; collected < launched; ++collected) {
      if (launched < kMostSteps && now_seconds() < start_seconds + kProbeSeconds) {
        ranks_.launch(plan(probe, false));
        ++launched;
      }
      timed.seconds = std::min(timed.seconds, collect().device_seconds);
    }
    return timed;
  }

  double switch_layout() {
    const int from = tp_layers_of(layout_, capacity_.layers);
    layout_ = other(layout_);
    ranks_.launch_move({.from_tp_layers = from, .to_tp_layers = capacity_.layers - from});
    return watchdog_.watch([this] { return ranks_.collect_move(); }).moving_seconds();
  }

 private:
  StepResult collect() {
    return watchdog_.watch([this] { return ranks_.collect(); });
  }

  std::shared_ptr<const StepPlan> plan(const Probe& probe, bool with_pages) {
    StepPlan plan{.tp_layers = tp_layers_of(layout_, capacity_.layers)};
    const int pages = with_pages ? pages_for(probe.tokens) : 0;
    for (int seat = 0; seat < probe.requests; ++seat) {
      const int first_page = pages * (layout_ == Layout::kTp ? seat : seat / capacity_.ranks);
      if (pages > 0) {
        plan.pages.push_back({.seat = seat, .page = first_page, .layout = layout_, .count = pages});
      }
      plan.segments.push_back({seat, seat % capacity_.ranks, probe.tokens - probe.rows, probe.rows, seat * probe.rows});
      plan.scores.push_back({.segment = seat, .offset = probe.rows - 1});
    }
    // Both layouts get the same tokens, and so read the same experts.
    plan.tokens.resize(std::size_t{1} * probe.requests * probe.rows);
    for (std::uint32_t i = 0; i < plan.tokens.size(); ++i) {
      plan.tokens[i] = static_cast<TokenId>(random_bits(probe.requests, i) % ranks_.deployment().model.vocabulary);
    }
    return std::make_shared<const StepPlan>(std::move(plan));
  }

  RankGroup& ranks_;
  Watchdog& watchdog_;
  const Capacity& capacity_;
  Layout layout_;
};

struct Probes {
  std::vector<Probe> decodes;
  std::size_t lengthened = 0;  // which of those `long_context` is to be set against
  Probe long_context;
  Probe lone_prompt;
  Probe spread_prompts;
};

void time_the_rest(Prober& prober, const Probes& probes, LayoutTimes& times) {
  const TimedStep& usual = times.decodes[probes.lengthened];
  const TimedStep longer = prober.time(probes.long_context);
  if (const auto more = static_cast<double>(longer.work.context_tokens - usual.work.context_tokens); more > 0) {
    times.context_token_seconds = std::max(0.0, longer.seconds - usual.seconds) / more;
  }
  times.lone_prompt = prober.time(probes.lone_prompt);
  times.spread_prompts = prober.time(probes.spread_prompts);
}

// Times batches of rising size for as long as there is time, and sizes the other probes by the speed found.
Probes explore(Prober& prober, int ranks, std::vector<TimedStep>& timed) {
  Probes probes;
  const double start_seconds = now_seconds();
  for (int size = 1;; size = std::min(size * (size < 16 ? 4 : 2), prober.most_requests())) {
    probes.lengthened = size <= kLongContextRequests ? probes.decodes.size() : probes.lengthened;
    probes.decodes.push_back(prober.decodes(size, kContextTokens));
    timed.push_back(prober.time(probes.decodes.back()));
    if (size == prober.most_requests() || now_seconds() > start_seconds + kDecodesSeconds) {
      break;
    }
  }
  probes.long_context = prober.decodes(probes.decodes[probes.lengthened].requests, kLongContextTokens);

  const double affordable_rows = kProbeSeconds * timed.back().work.decodes / timed.back().seconds;
  const auto rows = static_cast<int>(std::clamp<double>(affordable_rows, 1, prober.most_rows()));
  probes.lone_prompt = prober.prompts(1, std::min(rows, kPromptTokens));
  const int prompts = std::min(ranks * std::max(1, rows / (ranks * kPromptTokens)), prober.most_requests());
  probes.spread_prompts = prober.prompts(prompts, rows);
  return probes;
}

}  // namespace

Calibration calibrate(RankGroup& ranks, Watchdog& watchdog, Layout layout) {
  Calibration calibration{.ranks = ranks.capacity().ranks};
  LayoutTimes& here = calibration.times[static_cast<int>(layout)];
  LayoutTimes& there = calibration.times[static_cast<int>(other(layout))];

  Prober prober(ranks, watchdog, layout);
  const Probes probes = explore(prober, calibration.ranks, here.decodes);
  time_the_rest(prober, probes, here);

  calibration.switch_seconds = prober.switch_layout();
  for (const Probe& probe : probes.decodes) {
    there.decodes.push_back(prober.time(probe));
  }
  time_the_rest(prober, probes, there);
  calibration.switch_seconds = std::min(calibration.switch_seconds, prober.switch_layout());
  return calibration;
}

}  // namespace moebius
