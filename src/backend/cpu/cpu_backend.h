// The CPU back end: ranks are groups of threads, and kernels are vectorised for the processor found at run time.
#pragma once

#include <functional>
#include <memory>

#include "device/backend.h"
#include "network/links.h"

namespace moebius {

// Lets tests watch what a rank gives its links.
using WrapLinks = std::function<std::unique_ptr<Links>(std::unique_ptr<Links>, int rank)>;

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, WrapLinks wrap_links = {});

}  // namespace moebius
