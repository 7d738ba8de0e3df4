// Summaries of samples. Those of no samples are NaN.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace moebius {

inline double mean(std::span<const double> samples) {
  return std::reduce(samples.begin(), samples.end()) / static_cast<double>(samples.size());
}

// The smallest sample that at least `share` of them do not exceed.
inline double quantile(std::span<const double> samples, double share) {
  if (samples.empty()) {
    return NAN;
  }
  std::vector<double> sorted(samples.begin(), samples.end());
  std::ranges::sort(sorted);
  return sorted[static_cast<std::size_t>(std::max(1.0, std::ceil(share * static_cast<double>(sorted.size())))) - 1];
}

struct Point {
  double x = 0.0;
  double y = 0.0;
};

// Straight between the points, which rise in x, and level beyond them.
inline double interpolate(std::span<const Point> points, double x) {
  const auto above = std::ranges::lower_bound(points, x, {}, &Point::x);
  if (above == points.begin() || above == points.end()) {
    return points.empty() ? NAN : (above == points.end() ? points.back() : points.front()).y;
  }
  const Point& below = *std::prev(above);
  return std::lerp(below.y, above->y, (x - below.x) / (above->x - below.x));
}

}  // namespace moebius
