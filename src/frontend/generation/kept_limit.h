// Counts the kept tokens that a request's replies hold. How many a sample keeps cannot be known in advance, and a model
// that has diverged keeps most of its vocabulary for every token.
#pragma once

#include <cstdint>
#include <optional>

#include "frontend/json/api_error.h"
#include "schedule/request.h"

namespace moebius {

class KeptLimit {
 public:
  KeptLimit() = default;
  KeptLimit(const KeptLimit&) = delete;
  KeptLimit& operator=(const KeptLimit&) = delete;
  ~KeptLimit();

  // Returns why the request cannot go on, for the output that passes a limit and for all after it. One thread at a
  // time.
  const std::optional<ApiError>& count(const Output& output);

 private:
  std::int64_t samples_ = 0;
  std::int64_t kept_ = 0;
  std::optional<ApiError> error_;
};

}  // namespace moebius
