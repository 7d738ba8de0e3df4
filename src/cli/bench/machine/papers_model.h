// Qwen3-235B-A22B, the paper's model, for benchmarks that download nothing.
#pragma once

#include <filesystem>
#include <string>

#include "cli/report.h"
#include "launch/launch.h"

namespace moebius {

// Its config.json, with `overrides` in JSON merged over it. Throws an Error if they make no model.
ReportJson papers_config(const std::string& overrides);

// A config in a temporary folder, for as long as this lives.
class DummyCheckpoint {
 public:
  explicit DummyCheckpoint(const ReportJson& config);
  ~DummyCheckpoint();
  DummyCheckpoint(const DummyCheckpoint&) = delete;
  DummyCheckpoint& operator=(const DummyCheckpoint&) = delete;

  // The same options, but for this model.
  [[nodiscard]] LaunchOptions launch(LaunchOptions options) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace moebius
