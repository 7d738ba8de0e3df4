// A benchmark of routing: the router's product, the choice, and the sorting by expert.
#pragma once

namespace moebius::cuda {

void time_all_routing();

}  // namespace moebius::cuda
