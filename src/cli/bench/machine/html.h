// The pieces of a web page that needs no other file. Each takes plain text, and returns markup.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bench/statistics.h"
#include "cli/report.h"

namespace moebius::html {

struct Series {
  std::string name;
  std::vector<Point> points;
  int colour = 0;
  bool dashed = false;  // for what was not measured
};

struct Axis {
  std::string title;
  bool logarithmic = false;
};

std::string element(std::string_view tag, std::string_view text);
std::string table(const std::vector<Column>& columns, const ReportJson& rows);
// A point that an axis cannot show, such as a NaN, is left out.
std::string chart(const Axis& x, const Axis& y, std::vector<Series> series);

// `body` is markup. `data` is kept in the page for programs to read.
std::string page(std::string_view title, std::string_view body, const ReportJson& data);

}  // namespace moebius::html
