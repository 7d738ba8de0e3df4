// What the demo prints. A terminal gets colour and a live last row; a pipe gets the same rows, plain.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "cli/demo/traffic.h"
#include "engine/engine.h"

namespace moebius {

class DemoView {
 public:
  explicit DemoView(const PolicyOptions& policy);

  void show_title() const;
  void show_notice(std::string_view text) const;
  void show_plan(std::string_view model, std::string_view hardware);
  // Adds a row when the load or the layout has changed, and a line for a switch.
  void show_status(const EngineStatus& status);
  // The totals, then a reply that lived through a switch.
  void show_replies(std::span<const DemoReply> replies) const;

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] std::string paint(std::string_view style, std::string_view text) const;
  [[nodiscard]] std::string row(const EngineStatus& status) const;
  [[nodiscard]] std::string marked_text(const DemoReply& reply) const;
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  PolicyOptions policy_;
  bool terminal_;
  bool colour_;
  Clock::time_point start_;
  EngineStatus shown_;  // in the last row that stays
  double shown_seconds_ = 0.0;
};

}  // namespace moebius
