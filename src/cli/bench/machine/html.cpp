#include "cli/bench/machine/html.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <format>

namespace moebius::html {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top; }
.number { text-align: right; }
strong { color: #b00; }
svg { max-width: 100%; font-size: 13px; }
polyline { fill: none; stroke-width: 2; }
)";
constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73"};

// The plot's edges. Its legend lies to the right.
constexpr int kLeft = 64;
constexpr int kRight = 620;
constexpr int kTop = 12;
constexpr int kBottom = 300;

std::string escaped(std::string_view text) {
  return boost::replace_all_copy(boost::replace_all_copy(std::string(text), "&", "&amp;"), "<", "&lt;");
}

// Maps values to pixels, between round numbers that enclose them all.
class Scale {
 public:
  Scale(const Axis& axis, const std::vector<Series>& series, double Point::* coordinate, int first_pixel,
        int last_pixel)
      : logarithmic_(axis.logarithmic), first_pixel_(first_pixel), last_pixel_(last_pixel) {
    double lowest = logarithmic_ ? HUGE_VAL : 0.0;
    double highest = -HUGE_VAL;
    for (const Series& one : series) {
      for (const Point& point : one.points) {
        lowest = std::min(lowest, position(point.*coordinate));
        highest = std::max(highest, position(point.*coordinate));
      }
    }
    const double span = highest > lowest ? highest - lowest : 1.0;
    const double decade = std::pow(10.0, std::floor(std::log10(span / 2)));
    step_ = logarithmic_ ? std::ceil(span / 12) : decade * (span > 10 * decade ? 2 : 1);
    first_ = std::floor(lowest / step_);
    steps_ = std::max(1, static_cast<int>(std::ceil(highest / step_) - first_));
  }

  [[nodiscard]] double pixel(double value) const {
    return std::lerp(first_pixel_, last_pixel_, ((position(value) / step_) - first_) / steps_);
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= steps_; ++i) {
      values.push_back(logarithmic_ ? std::exp2((first_ + i) * step_) : (first_ + i) * step_);
    }
    return values;
  }

 private:
  [[nodiscard]] double position(double value) const { return logarithmic_ ? std::log2(value) : value; }

  bool logarithmic_;
  double first_pixel_;
  double last_pixel_;
  double step_;
  double first_;  // in steps
  int steps_;
};

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return std::format(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor, escaped(text));
}

std::string line(const std::vector<Point>& pixels, std::string_view colour, bool dashed = false) {
  std::string points;
  for (const Point& pixel : pixels) {
    points += std::format("{:.1f},{:.1f} ", pixel.x, pixel.y);
  }
  return std::format(R"(<polyline points="{}" stroke="{}"{}/>)", points, colour,
                     dashed ? R"( stroke-dasharray="5 4")" : "");
}

}  // namespace

std::string element(std::string_view tag, std::string_view text) {
  return std::format("<{0}>{1}</{0}>\n", tag, escaped(text));
}

std::string table(const std::vector<Column>& columns, const ReportJson& rows) {
  std::string head;
  std::vector<std::string> lines(rows.size());
  for (const Column& column : columns) {
    const bool is_text = std::ranges::any_of(
        rows, [&](const ReportJson& row) { return row.value(column.key, ReportJson()).is_string(); });
    const std::string_view kind = is_text ? "" : R"( class="number")";
    head += std::format("<th{}>{}", kind, escaped(column.heading));
    for (std::size_t i = 0; i < rows.size(); ++i) {
      lines[i] += std::format("<td{}>{}", kind, escaped(column.text_in(rows[i])));
    }
  }
  std::string markup = "<table>\n<tr>" + head;
  for (const std::string& cells : lines) {
    markup += "\n<tr>" + cells;
  }
  return markup + "\n</table>\n";
}

std::string chart(const Axis& x, const Axis& y, std::vector<Series> series) {
  const auto shows = [](const Axis& axis, double value) {
    return std::isfinite(value) && (axis.logarithmic ? value > 0 : value >= 0);
  };
  for (Series& one : series) {
    std::erase_if(one.points, [&](const Point& point) { return !shows(x, point.x) || !shows(y, point.y); });
  }
  std::erase_if(series, [](const Series& one) { return one.points.empty(); });
  if (series.empty()) {
    return "";
  }
  const Scale across(x, series, &Point::x, kLeft, kRight);
  const Scale up(y, series, &Point::y, kBottom, kTop);
  std::string svg =
      R"(<svg viewBox="0 0 880 345" width="880" role="img">)" + element("title", y.title + " by " + x.title);
  for (const double tick : across.ticks()) {
    svg += label(across.pixel(tick), kBottom + 18, "middle", std::format("{:g}", tick));
  }
  for (const double tick : up.ticks()) {
    svg += line({{kLeft, up.pixel(tick)}, {kRight, up.pixel(tick)}}, "#eee");
    svg += label(kLeft - 6, up.pixel(tick) + 4, "end", std::format("{:g}", tick));
  }
  svg += label((kLeft + kRight) / 2.0, kBottom + 38, "middle", x.title);
  svg += R"svg(<g transform="rotate(-90)">)svg" + label((kTop + kBottom) / -2.0, 13, "middle", y.title) + "</g>";
  for (double row = kTop + 10; Series& one : series) {
    for (Point& point : one.points) {
      point = {across.pixel(point.x), up.pixel(point.y)};
    }
    const char* colour = kColours.at(one.colour);
    svg += line(one.points, colour, one.dashed) + line({{kRight + 16, row}, {kRight + 40, row}}, colour, one.dashed);
    svg += label(kRight + 46, row + 4, "start", one.name) + '\n';
    row += 22;
  }
  return svg + "</svg>\n";
}

std::string page(std::string_view title, std::string_view body, const ReportJson& data) {
  const std::string json = data.dump(-1, ' ', false, ReportJson::error_handler_t::replace);
  return std::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
{}<style>{}</style>
{}{}<script type="application/json" id="results">{}</script>
</html>
)",
                     element("title", title), kStyle, element("h1", title), body,
                     boost::replace_all_copy(json, "<", "\\u003c"));
}

}  // namespace moebius::html
