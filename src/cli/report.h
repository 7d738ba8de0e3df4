// A command's results: tables that are printed row by row as they come. With JSON, which comes as one document at the
// end, they go to standard error, so that a run that is cut short loses no row.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace moebius {

using ReportJson = nlohmann::ordered_json;

struct Column {
  std::string heading;  // its width too
  std::string key;
  int decimals = 0;
  double scale = 1.0;

  // A missing or NaN number is a dash.
  [[nodiscard]] std::string text_in(const ReportJson& row) const;
};

class Report {
 public:
  explicit Report(bool json) : json_(json) {}

  // For one reader each.
  void say(const std::string& line) const;
  void set(const std::string& key, ReportJson value) { document_[key] = std::move(value); }

  // A row may have more keys than there are columns, for JSON alone.
  void begin_table(std::string key, std::vector<Column> columns);
  // Each row of this table then says how many of so many are done.
  void show_progress(std::size_t rows) { expected_rows_ = rows; }
  void add_row(ReportJson row);

  // Returns the document, whether or not it prints it.
  ReportJson finish();

 private:
  bool json_;
  ReportJson document_ = ReportJson::object();
  std::string table_;
  std::vector<Column> columns_;
  std::size_t expected_rows_ = 0;
};

}  // namespace moebius
