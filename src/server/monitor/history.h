// The engine's last ten minutes, kept on a thread of its own: what the page draws and the throughput line sums up.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>

#include "base/clock.h"
#include "engine/engine.h"
#include "frontend/json/json_writer.h"

namespace moebius {

// Times are seconds since it was made. Any thread may add a switch or write.
class History {
 public:
  // `engine` must last until stop(). An interval of 0 logs nothing.
  void start(const Engine& engine, double log_interval_seconds);
  void stop() { thread_ = {}; }

  void add_switch(const SwitchReport& report);

  // Writes the members `start_id` and `now`, and `samples` and `switches` that are later than `since`.
  void write(JsonWriter& json, double since) const;

 private:
  struct Sample {
    double time = 0.0;
    std::string_view layout;
    int running = 0;
    int waiting = 0;
    std::uint64_t prompt_tokens = 0;
    std::uint64_t generated_tokens = 0;
  };
  struct Switch {
    double time = 0.0;
    SwitchReport report;
  };

  static std::string random_id();
  void keep(const std::stop_token& stop, const Engine& engine, double log_interval_seconds);
  Sample add_sample(const EngineStatus& status);
  [[nodiscard]] double now() const { return now_seconds() - made_at_; }

  const std::string start_id_ = random_id();  // tells a reader whose clock the times are on
  const double made_at_ = now_seconds();
  mutable std::mutex mutex_;
  std::deque<Sample> samples_;
  std::deque<Switch> switches_;
  std::jthread thread_;
};

}  // namespace moebius
