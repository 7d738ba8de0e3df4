#include "model/readers/feed_forward.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>

#include "base/limits.h"
#include "model/readers/mixers.h"

namespace moebius {

void read_experts(const Config& config, ModelSpec& model, std::string_view count_key, std::string_view width_key) {
  model.experts = config.size(count_key, kMaxExperts);
  model.experts_per_token = config.size("num_experts_per_tok", std::min(model.experts, kMaxExpertsPerToken));
  model.expert_width = config.size(width_key, kMaxWidth);
}

void read_expert_groups(const Config& config, ModelSpec& model) {
  const int groups = config.size("n_group", kMaxExpertGroups);
  const int chosen = config.size("topk_group", groups);
  const int size = model.experts / groups;
  config.expect(size * groups == model.experts, "n_group", std::format("a divisor of the {} experts", model.experts));
  config.expect(
      chosen * size >= model.experts_per_token, "topk_group",
      std::format("enough groups of {} for the {} experts of num_experts_per_tok", size, model.experts_per_token));
  if (chosen < groups) {
    config.expect(size >= 2 || !model.routing.sigmoid, "n_group", "small enough to leave two experts in a group");
    model.routing.groups = groups;
    model.routing.chosen_groups = chosen;
  }
}

void read_sigmoid_routing(const Config& config, ModelSpec& model) {
  config.require(R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc"})");
  model.choice_bias = true;
  model.routing = {.renormalize = config.flag("norm_topk_prob"),
                   .sigmoid = true,
                   .scale = static_cast<float>(config.positive_or("routed_scaling_factor", 1.0))};
  read_expert_groups(config, model);
}

void read_shared_experts(const Config& config, ModelSpec& model, std::string_view count_key) {
  model.shared_width = model.expert_width * config.count(count_key, kMaxWidth / model.expert_width);
}

void read_gated_shared_expert(const Config& config, ModelSpec& model) {
  model.shared_width = config.size("shared_expert_intermediate_size", kMaxWidth);
  model.shared_gate = true;
}

void set_dense_layers(ModelSpec& model, const std::vector<int>& has_experts) {
  for (int layer = 0; layer < model.layers; ++layer) {
    if (has_experts[layer] == 0) {
      model.dense_layers.push_back(layer);
    }
  }
}

void read_leading_dense_layers(const Config& config, ModelSpec& model) {
  set_dense_layers(model, read_layer_list(config, model, "mlp_layer_types", {"dense", "sparse"}, [&](int layer) {
                     return layer >= config.count("first_k_dense_replace", kMaxLayers);
                   }));
}

void read_scattered_dense_layers(const Config& config, ModelSpec& model) {
  constexpr std::string_view kList = "mlp_only_layers";
  const nlohmann::json listed = config.has(kList) ? config.at(kList) : nlohmann::json::array();
  config.expect(listed.is_array() && std::ranges::all_of(listed, &nlohmann::json::is_number_integer), kList,
                "a list of layer numbers");
  const int step = config.has("decoder_sparse_step") ? config.size("decoder_sparse_step", kMaxLayers) : 1;
  for (int layer = 0; layer < model.layers; ++layer) {
    if ((layer + 1) % step != 0 || std::find(listed.begin(), listed.end(), layer) != listed.end()) {
      model.dense_layers.push_back(layer);
    }
  }
}

void read_deepseek_experts(const Config& config, ModelSpec& model) {
  config.require(R"({"moe_layer_freq": 1, "swiglu_limit": null})");
  read_experts(config, model, "n_routed_experts", "moe_intermediate_size");
  read_sigmoid_routing(config, model);
  read_shared_experts(config, model, "n_shared_experts");
  read_leading_dense_layers(config, model);
}

}  // namespace moebius
