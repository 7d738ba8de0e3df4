#include "cli/check.h"

#include <spdlog/spdlog.h>

#include <iostream>

#include "base/error.h"

namespace moebius {

bool print_checkup(const CheckOptions& options, const std::function<void(const Finding&)>& tell) {
  const auto make = [&options](int ranks) {
    BackendOptions backend = options.launch.backend;
    if (ranks != 0) {
      backend.ranks = ranks;
      backend.network = nullptr;
    }
    return make_backend(options.launch.device, backend);
  };
  const auto print = [&](Finding finding) {
    if (!finding.good) {
      finding.detail = options.fit_advice(finding.detail);
    }
    std::cout << (finding.good ? "ok      " : "FAILED  ") << finding.subject << ": " << finding.detail << '\n'
              << std::flush;
    tell(finding);
  };
  return check_machine(make, options.seconds, print);
}

void run_check(const CheckOptions& options) {
  spdlog::set_level(spdlog::level::warn);
  if (!print_checkup(options, [](const Finding& /*finding*/) {})) {
    throw Error("this machine failed the check; do not serve on it as it is");
  }
  std::cout << "This machine passed.\n";
}

}  // namespace moebius
