#include "engine/watchdog.h"

#include <chrono>
#include <condition_variable>
#include <format>
#include <utility>

namespace moebius {

Watchdog::Watchdog(double stall_seconds, std::function<void(const std::string&)> take_over)
    : thread_([this, stall_seconds, take_over = std::move(take_over)](const std::stop_token& stop) {
        if (const auto cause = await_stall(stop, stall_seconds)) {
          take_over(*cause);
        }
      }) {}

void Watchdog::lose_patience(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  known_cause_ = cause;
}

bool Watchdog::has_lost_patience() {
  const std::scoped_lock lock(mutex_);
  return known_cause_.has_value();
}

void Watchdog::end_wait() {
  if (std::int64_t expected = waits_; !wait_.compare_exchange_strong(expected, kNotWaiting)) {
    throw TakenOver{};
  }
}

// Counts its own ticks and reads no clock, so that a process that was suspended is not taken for a stuck one.
std::optional<std::string> Watchdog::await_stall(const std::stop_token& stop, double stall_seconds) {
  constexpr std::chrono::duration<double> kTick(0.25);
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  std::int64_t seen = kNotWaiting;
  double seconds = 0.0;
  while (!never.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
    const std::int64_t before = std::exchange(seen, wait_.load());
    seconds = seen == before && seen != kNotWaiting ? seconds + kTick.count() : 0.0;
    const double limit = stall_seconds + extra_seconds_;
    const bool overdue = seconds >= (known_cause_ ? kTick.count() : limit);
    if (std::int64_t expected = seen; overdue && wait_.compare_exchange_strong(expected, kTakenOver)) {
      return known_cause_.value_or(std::format("a rank is stuck: its work has not ended after {:.4g} s", limit));
    }
  }
  return std::nullopt;
}

}  // namespace moebius
