#include "routing.h"

#include <format>
#include <iostream>
#include <string_view>

#include "rank.h"

namespace moebius::cuda {
namespace {

void time_routing(std::string_view family, int hidden, int experts, int per_token, const Routing& routing) {
  Rank rank({.hidden = hidden, .experts = experts, .experts_per_token = per_token, .max_tp_rows = kMaxRows}, 4);
  std::vector<Router> routers(kLayers);
  for (Router& router : routers) {
    router = {.weights = rank.weights({}, experts, hidden),
              .routing = routing,
              .choice_bias = routing.sigmoid ? rank.put(std::vector(experts, 0.0F)) : nullptr};
  }
  const Bf16* inputs = rank.random(kMaxRows, hidden);
  const std::int32_t* positions = rank.put(std::vector<std::int32_t>(kMaxRows));
  for (const int rows : {1, 32, 256, kMaxRows}) {
    const double time = rank.microseconds(
        [&](int layer) { rank.ops().route(inputs, routers[layer], {}, {.rows = rows, .positions = positions}); });
    std::cout << std::format(R"({{"kernel":"routing","case":"{}, {} tokens","us":{:.1f}}})"
                             "\n",
                             family, rows, time);
  }
}

}  // namespace

void time_all_routing() {
  time_routing("Qwen3-30B", 2048, 128, 8, {});
  time_routing("Qwen3.5-397B", 4096, 512, 10, {});
  time_routing("DeepSeek-V3", 7168, 256, 8, {.sigmoid = true, .groups = 8, .chosen_groups = 4, .scale = 2.5F});
  time_routing("Kimi K2", 7168, 384, 8, {.sigmoid = true, .scale = 2.827F});
}

}  // namespace moebius::cuda
