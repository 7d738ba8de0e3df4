// The experts that a request's rows took. They are kept page by page, so that whoever shares a page shares its routes.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "layout/plans.h"

namespace moebius {

// [kPageTokens][routes_per_row]. A row is filled when its step is applied, which may be after others have come to
// share the page, but is before any of them has a token.
using PageRoutes = std::shared_ptr<ExpertId[]>;

// Some consecutive rows of one page.
struct RouteRows {
  PageRoutes page;
  int first = 0;
  int count = 0;
};

// Rows that await their routes from a step in flight. Their request may be gone by the time that those come.
struct AwaitedRoutes {
  RouteRows rows;
  int step_row = 0;

  void fill(std::span<const ExpertId> step_routes, std::size_t per_row) const;
};

class RouteLog {
 public:
  explicit RouteLog(int per_row) : per_row_(per_row) {}

  // Of the KV that the request holds now.
  [[nodiscard]] const PageRoutes& page(int index) const { return pages_[index]; }
  // Each as it was when the request first had it, though its KV may have been computed again since.
  [[nodiscard]] std::vector<ExpertId> first_rows(int count) const;

  // These two take the rows in order, from 0 again after `restart`.
  void add_found(PageRoutes page);
  void add_planned(int position, int count, int step_row, std::vector<AwaitedRoutes>& awaited);
  void restart() { pages_.clear(); }

 private:
  void keep_until(int end);

  std::size_t per_row_;
  std::vector<PageRoutes> pages_;
  std::vector<RouteRows> kept_;
  int kept_rows_ = 0;
};

}  // namespace moebius
