#include "cli/check.h"

#include <spdlog/spdlog.h>

#include <iostream>

#include "base/error.h"
#include "check/checkup.h"

namespace moebius {

void run_check(const CheckOptions& options) {
  spdlog::set_level(spdlog::level::warn);
  const auto make = [&options](int ranks) {
    BackendOptions backend = options.launch.backend;
    backend.ranks = ranks == 0 ? backend.ranks : ranks;
    return make_backend(options.launch.device, backend);
  };
  const auto print = [](const Finding& finding) {
    std::cout << (finding.good ? "ok      " : "FAILED  ") << finding.subject << ": " << finding.detail << '\n'
              << std::flush;
  };
  if (!check_machine(make, options.seconds, print)) {
    throw Error("this machine failed the check; do not serve on it as it is");
  }
  std::cout << "This machine passed.\n";
}

}  // namespace moebius
