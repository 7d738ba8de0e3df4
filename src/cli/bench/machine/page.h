// What the report of `moebius bench machine` says.
#pragma once

#include <string>

#include "cli/report.h"

namespace moebius {

// A web page, with a section for each part that the document has so far.
std::string machine_page(const ReportJson& document);

}  // namespace moebius
