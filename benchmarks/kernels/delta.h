// A benchmark of the delta rule: all between its projections.
#pragma once

namespace moebius::cuda {

void time_all_delta();

}  // namespace moebius::cuda
