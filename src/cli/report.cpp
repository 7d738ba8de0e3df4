#include "cli/report.h"

#include <cmath>
#include <format>
#include <iostream>

namespace moebius {

std::string Column::text_in(const ReportJson& row) const {
  const ReportJson value = row.value(key, ReportJson());
  if (value.is_number() && !std::isnan(value.get<double>())) {
    return std::format("{:.{}f}", value.get<double>() * scale, decimals);
  }
  return value.is_string() ? value.get<std::string>() : "-";
}

void Report::say(const std::string& line) const {
  if (!json_) {
    std::cout << line << '\n' << std::flush;
  }
}

void Report::begin_table(std::string key, std::vector<Column> columns) {
  table_ = std::move(key);
  columns_ = std::move(columns);
  expected_rows_ = 0;
  document_[table_] = ReportJson::array();
}

void Report::add_row(ReportJson row) {
  std::string heading = "\n";
  std::string line;
  for (const Column& column : columns_) {
    const std::string text = column.text_in(row);
    const std::size_t width = column.heading.size();
    heading += column.heading + "  ";
    line += row.value(column.key, ReportJson()).is_string() ? std::format("{:{}}  ", text, width)
                                                            : std::format("{:>{}}  ", text, width);
  }
  if (expected_rows_ > 0) {
    heading += "done";
    line += std::format("{} of {}", document_[table_].size() + 1, expected_rows_);
  }
  const auto trimmed = [](const std::string& text) { return text.substr(0, text.find_last_not_of(' ') + 1); };
  std::ostream& output = json_ ? std::cerr : std::cout;
  if (document_[table_].empty()) {
    output << trimmed(heading) << '\n';
  }
  output << trimmed(line) << '\n' << std::flush;
  document_[table_].push_back(std::move(row));
}

ReportJson Report::finish() {
  if (json_) {
    std::cout << document_.dump(2, ' ', false, ReportJson::error_handler_t::replace) << '\n';
  }
  return std::move(document_);
}

}  // namespace moebius
