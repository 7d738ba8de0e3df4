#include "launch/logging.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <mutex>

namespace moebius {

void log_to_standard_error(const std::string& level) {
  static std::once_flag once;
  std::call_once(once, [] {
    spdlog::set_default_logger(spdlog::stderr_color_mt("moebius"));
    spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$: %v");
  });
  spdlog::set_level(spdlog::level::from_str(level));
}

}  // namespace moebius
