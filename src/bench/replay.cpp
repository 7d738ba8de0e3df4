#include "bench/replay.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <span>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "bench/lockstep.h"
#include "bench/statistics.h"

namespace moebius {
namespace {

constexpr double kDeliverySeconds = 1e-3;
constexpr double kProgressSeconds = 0.1;

// The engine's thread writes it, and the sinks own it, so that it outlives a replay that throws.
struct Recorder {
  Recorder(const Engine& engine, std::size_t requests)
      : engine(engine), last_token_seconds(requests, -1.0), open(requests) {
    replay.first_token_seconds.resize(requests);
  }

  void receive(std::size_t request, double due_seconds, const Output& output) {
    const double seconds = now_seconds() - start_seconds;
    if (output.token) {
      if (replay.deliveries.empty() || seconds > replay.deliveries.back().seconds + kDeliverySeconds) {
        const EngineStatus status = engine.status();
        replay.deliveries.push_back({.seconds = seconds,
                                     .load = status.running + status.waiting,
                                     .layout = output.layout,
                                     .rolling = output.rolling});
      }
      Delivery& delivery = replay.deliveries.back();
      delivery.tokens_so_far = ++tokens;
      if (const double last = std::exchange(last_token_seconds[request], seconds); last < 0.0) {
        replay.first_token_seconds[request] = seconds - due_seconds;
      } else {
        ++delivery.gaps;
        delivery.gap_sum_seconds += seconds - last;
        delivery.longest_gap_seconds = std::max(delivery.longest_gap_seconds, seconds - last);
      }
    }
    has_failed = has_failed || output.finish == Finish::kFailed;
    if (output.finish && --open == 0) {
      replay.seconds = seconds;
      done.set_value();
    }
  }

  const Engine& engine;
  Replay replay;
  double start_seconds = now_seconds();
  std::vector<double> last_token_seconds;
  std::size_t open;
  bool has_failed = false;
  std::atomic<std::int64_t> tokens = 0;
  std::promise<void> done;
};

double seconds_at(const Replay& replay, std::int64_t tokens) {
  return std::ranges::lower_bound(replay.deliveries, tokens, {}, &Delivery::tokens_so_far)->seconds;
}

template <typename T>
std::span<const T> within(const std::vector<T>& events, double from_seconds, double until_seconds) {
  return {std::ranges::lower_bound(events, from_seconds, {}, &T::seconds),
          std::ranges::lower_bound(events, until_seconds, {}, &T::seconds)};
}

}  // namespace

Replay replay(Engine& engine, const Workload& workload, const TokenProgress& progress) {
  if (workload.empty()) {
    throw Error("the workload has no requests");
  }
  std::int64_t total_tokens = 0;
  for (const Arrival& arrival : workload) {
    total_tokens += arrival.reply_tokens;
  }
  const Arrival longest = std::ranges::max(
      workload, {}, [](const Arrival& arrival) { return std::int64_t{arrival.prompt_tokens} + arrival.reply_tokens; });
  engine.validate(random_request(engine.model(), 0, longest.prompt_tokens, longest.reply_tokens));

  const EngineStatus before = engine.status();
  const auto recorder = std::make_shared<Recorder>(engine, workload.size());
  const std::future<void> done = recorder->done.get_future();
  const auto wait_until = [&](double seconds) {
    for (double left = 0.0; (left = recorder->start_seconds + seconds - now_seconds()) > 0.0;) {
      if (done.wait_for(std::chrono::duration<double>(std::min(left, kProgressSeconds))) == std::future_status::ready) {
        break;
      }
      if (const auto failure = engine.status().failure) {
        throw Error(*failure);
      }
      progress(std::min(recorder->tokens.load(), total_tokens - 1), total_tokens);
    }
  };
  for (std::size_t i = 0; i < workload.size(); ++i) {
    const auto [seconds, prompt_tokens, reply_tokens] = workload[i];
    Request request = random_request(engine.model(), static_cast<int>(i), prompt_tokens, reply_tokens);
    wait_until(seconds);
    engine.submit(std::move(request),
                  [recorder, i, seconds](const Output& output) { recorder->receive(i, seconds, output); });
  }
  wait_until(HUGE_VAL);

  const EngineStatus after = engine.status();
  if (after.failure) {
    throw Error(*after.failure);
  }
  if (recorder->has_failed) {
    throw Error(kNotFinite);
  }
  progress(total_tokens, total_tokens);
  recorder->replay.switches = after.switches - before.switches;
  recorder->replay.preemptions = after.preemptions - before.preemptions;
  return std::move(recorder->replay);
}

double seconds_with_free_switches(const Replay& one, const Replay& another) {
  double total = 0.0;
  double one_start = 0.0;
  double another_start = 0.0;
  int load = 0;
  for (const Delivery& delivery : one.deliveries) {
    load = std::max(load, delivery.load);
    if (2 * delivery.load <= load || &delivery == &one.deliveries.back()) {
      const double another_end = seconds_at(another, delivery.tokens_so_far);
      total += std::min(delivery.seconds - one_start, another_end - another_start);
      one_start = delivery.seconds;
      another_start = another_end;
      load = delivery.load;
    }
  }
  return total;
}

Period summarise(const Workload& workload, const Replay& replay, double from_seconds, double until_seconds) {
  const std::span<const Arrival> arrivals = within(workload, from_seconds, until_seconds);
  const auto waits = std::span(replay.first_token_seconds).subspan(arrivals.data() - workload.data(), arrivals.size());
  Period period{.arrivals = static_cast<int>(arrivals.size()),
                .mean_first_token_seconds = mean(waits),
                .p99_first_token_seconds = quantile(waits, 0.99)};
  double gaps = 0.0;
  const std::span<const Delivery> deliveries = within(replay.deliveries, from_seconds, until_seconds);
  for (const Delivery& delivery : deliveries) {
    gaps += delivery.gaps;
    period.mean_gap_seconds += delivery.gap_sum_seconds;
    period.longest_gap_seconds = std::max(period.longest_gap_seconds, delivery.longest_gap_seconds);
    period.highest_load = std::max(period.highest_load, delivery.load);
    period.ep_share += delivery.layout == Layout::kEp ? 1.0 : 0.0;
  }
  period.mean_gap_seconds /= gaps;
  period.ep_share /= static_cast<double>(deliveries.size());
  return period;
}

}  // namespace moebius
