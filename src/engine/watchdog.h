// Notices when the engine's thread has waited too long for the ranks. A stuck rank cannot be interrupted, and neither
// can that wait, so the watchdog's own thread then takes over the engine's state and its duty to answer everybody.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace moebius {

class Watchdog {
 public:
  // Thrown on a thread that comes back from its wait too late, and must touch nothing more.
  struct TakenOver {};

  // Calls `take_over` with the cause, once at most, and destruction waits for it to return.
  Watchdog(double stall_seconds, std::function<void(const std::string&)> take_over);

  // From now on the ranks are known to have failed, and get only a moment. Safe from any thread.
  void lose_patience(const std::string& cause);

  [[nodiscard]] bool has_lost_patience();

  [[nodiscard]] bool has_taken_over() const { return wait_ == kTakenOver; }
  // Ends its thread, as destruction does.
  void stop() { thread_ = {}; }

  // `wait` must leave alone what `take_over` uses.
  template <typename Wait>
  auto watch(Wait wait, double extra_seconds = 0.0) {
    extra_seconds_ = extra_seconds;
    wait_.store(++waits_);
    decltype(wait()) result;
    try {
      result = wait();
    } catch (...) {
      end_wait();
      throw;
    }
    end_wait();
    return result;
  }

 private:
  static constexpr std::int64_t kNotWaiting = 0;
  static constexpr std::int64_t kTakenOver = -1;

  void end_wait();
  std::optional<std::string> await_stall(const std::stop_token& stop, double stall_seconds);

  std::mutex mutex_;
  std::optional<std::string> known_cause_;
  std::int64_t waits_ = 0;
  std::atomic<double> extra_seconds_ = 0.0;
  std::atomic<std::int64_t> wait_ = kNotWaiting;  // or the number of the one under way
  std::jthread thread_;
};

}  // namespace moebius
