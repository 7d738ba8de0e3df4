// `moebius demo`: the real server on two ranks, a burst of chats that drains to a tail, and the switches it causes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "launch/launch.h"

namespace moebius {

inline constexpr std::string_view kDemoModel = "ibm-granite/granite-3.1-1b-a400m-instruct";

struct DemoOptions {
  std::optional<std::string> model;  // unset: kDemoModel, or a built-in one if that cannot be had
  LaunchOptions launch;              // for its device
};

void run_demo(const DemoOptions& options);

}  // namespace moebius
