#include "launch/progress_display.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <chrono>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <memory>

namespace moebius {
namespace {

class ProgressDisplay {
 public:
  explicit ProgressDisplay(std::string unit) : unit_(std::move(unit)) {}

  void update(std::string_view job, std::uint64_t done, std::uint64_t total) {
    const Clock::time_point now = Clock::now();
    const bool finished = done >= total;
    if (job != job_) {
      job_ = job;
      bar_.reset();
      next_update_ = now;
    }
    if (now < next_update_ && !finished) {
      return;
    }
    next_update_ = now + std::chrono::milliseconds(terminal_ ? 100 : 5000);

    const std::uint64_t percent = finished ? 100 : 100 * done / total;
    const std::string amount =
        fmt::format("{}% of {}", percent, unit_.empty() ? format_bytes(total) : fmt::format("{} {}", total, unit_));
    if (terminal_) {
      draw(percent, amount);
    } else {
      spdlog::info("{}: {}", job, amount);
    }
    if (finished) {
      job_.clear();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  void draw(std::uint64_t percent, const std::string& amount) {
    namespace option = indicators::option;
    if (!bar_) {
      // A line that wraps cannot be redrawn, so a long job gets a line of its own.
      std::cerr << job_ << '\n';
      bar_ = std::make_unique<indicators::ProgressBar>(
          option::BarWidth{32}, option::Start{"  "}, option::Fill{"━"}, option::Lead{"━"}, option::Remainder{"·"},
          option::End{""}, option::ShowElapsedTime{true}, option::ShowRemainingTime{true}, option::Stream{std::cerr});
    }
    bar_->set_option(option::PostfixText{amount});
    bar_->set_progress(percent);
  }

  std::string unit_;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::string job_;
  Clock::time_point next_update_;
  std::unique_ptr<indicators::ProgressBar> bar_;
};

}  // namespace

Progress make_progress_display(std::string unit) {
  return std::bind_front(&ProgressDisplay::update, std::make_shared<ProgressDisplay>(std::move(unit)));
}

std::string format_bytes(std::uint64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  return amount >= 1e9   ? fmt::format("{:.2f} GB", amount / 1e9)
         : amount >= 1e6 ? fmt::format("{:.1f} MB", amount / 1e6)
                         : fmt::format("{:.1f} kB", amount / 1e3);
}

}  // namespace moebius
